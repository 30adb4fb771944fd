"""The scratch file for swapped KV. It has no name, so nobody else can open it and none is left."""

import logging
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from chairlift.scheduling.plan import Move

log = logging.getLogger("chairlift")


class SwapFile:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._warned = False

    def write(self, memory: NDArray[np.uint8], move: Move) -> bool:
        return self._copy(os.pwritev, memory, move)

    def read(self, memory: NDArray[np.uint8], move: Move) -> bool:
        return self._copy(os.preadv, memory, move)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _copy(self, transfer: Callable[..., int], memory: NDArray[Any], move: Move) -> bool:
        size = memory.shape[1]
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="chairlift-")  # noqa: SIM115
            for block, place in zip(move.blocks, move.places, strict=True):
                if transfer(self._file.fileno(), [memory[block]], place * size) != size:
                    raise OSError("only part of a block was copied")
        except OSError as error:
            if not self._warned:
                log.warning("KV cannot be swapped (%s), so it is recomputed; see TMPDIR", error)
            self._warned = True
            return False
        return True
