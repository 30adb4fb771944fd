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

import chairlift._native as native
from chairlift.backends.base import ModelBackend
from chairlift.scheduling.batch import SwapOp

log = logging.getLogger("chairlift")


class HostBackend(ModelBackend):
    def __init__(self, pools: list[NDArray[np.uint8]], swap_bytes: int) -> None:
        """Each group's pool has a row for each block."""
        self.pools = pools
        self._swap_bytes = swap_bytes
        self._file: IO[bytes] | None = None
        self._warned = False

    def swap_out(self, move: SwapOp) -> bool:
        return self._copy(os.pwritev, move)

    def swap_in(self, move: SwapOp) -> bool:
        return self._copy(os.preadv, move)

    def discard(self, group: int, block: int) -> None:
        native.discard(self.pools[group], block)

    def close(self) -> None:
        if self._file:
            self._file.close()
        del self.pools

    def _copy(self, transfer: Callable[..., int], move: SwapOp) -> bool:
        size = self._swap_bytes
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="chairlift-")  # noqa: SIM115
            for group, block, part, place in move.parts:
                data = self.pools[group][block, part * size : (part + 1) * size]
                if transfer(self._file.fileno(), [data], place * size) != len(data):
                    raise OSError("only part of a block was copied")
        except OSError as error:
            if not self._warned:
                log.warning("KV cannot be swapped (%s), so it is recomputed; see TMPDIR", error)
            self._warned = True
            return False
        return True
