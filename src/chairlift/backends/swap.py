"""Swapping for backends whose KV lies in this process's memory.

The scratch file has no name, so nobody else can open it and none is left behind.
"""

import logging
import os
import tempfile
from collections.abc import Callable
from typing import IO

import numpy as np
from numpy.typing import NDArray

from chairlift.backends.base import ModelBackend
from chairlift.scheduling.batch import Move

log = logging.getLogger("chairlift")


class HostBackend(ModelBackend):
    def __init__(self, pool: NDArray[np.uint8]) -> None:
        """`pool` has a row for each block."""
        self.pool = pool
        self._file: IO[bytes] | None = None
        self._warned = False

    def swap_out(self, move: Move) -> bool:
        return self._copy(os.pwritev, move)

    def swap_in(self, move: Move) -> bool:
        return self._copy(os.preadv, move)

    def close(self) -> None:
        if self._file:
            self._file.close()
        del self.pool

    def _copy(self, transfer: Callable[..., int], move: Move) -> bool:
        size = self.pool.shape[1]
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="chairlift-")  # noqa: SIM115
            for block, place in zip(move.blocks, move.places, strict=True):
                if transfer(self._file.fileno(), [self.pool[block]], place * size) != size:
                    raise OSError("only part of a block was copied")
        except OSError as error:
            if not self._warned:
                log.warning("KV cannot be swapped (%s), so it is recomputed; see TMPDIR", error)
            self._warned = True
            return False
        return True
