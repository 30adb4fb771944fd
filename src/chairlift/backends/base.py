"""What the backends with a real model have in common."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from chairlift.backends.swap import SwapFile
from chairlift.scheduling.plan import Chunk, Outcome, Pick, Plan


class Backend(Protocol):
    def execute(self, plan: Plan) -> Outcome: ...


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a backend will be and take, known before it loads anything."""

    weights: str
    isa: str
    threads: int
    weight_bytes: int
    head_bytes: int  # the part of those that only rows with logits read
    layer_bytes: int  # the part that every step reads
    block_bytes: int


class ModelBackend(ABC):
    memory: NDArray[np.uint8]  # the KV pool, one row for each block

    def __init__(self) -> None:
        self._swap = SwapFile()

    def execute(self, plan: Plan) -> Outcome:
        began = time.perf_counter()
        failed = [move for move in plan.swap_out if not self._swap.write(self.memory, move)]
        failed += [move for move in plan.swap_in if not self._swap.read(self.memory, move)]
        moved = time.perf_counter()
        picks = self.run(plan.chunks) if plan.chunks else []
        return Outcome(picks, time.perf_counter() - moved, moved - began, failed)

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> list[list[Pick]]:
        """One pass of the model over all the chunks."""

    def interrupt(self) -> None:  # noqa: B027  (optional)
        """Cuts the current step short, from any thread. No step can follow."""

    def close(self) -> None:
        self._swap.close()
        del self.memory
