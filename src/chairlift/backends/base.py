"""What the backends with a real model have in common."""

import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from chairlift.cache.layout import Layout
from chairlift.scheduling.batch import Batch, NewSequence, Outcome, SwapOp

FLOATING = ("float32", "bf16")


class Backend(ABC):
    @abstractmethod
    def advance(self, batch: Batch, seconds: float) -> Outcome | None:
        """Works on a step for about so long. None if it is unfinished: give the same batch again.

        A backend that cannot stop in the middle of a step finishes it.
        """

    def execute(self, batch: Batch) -> Outcome:
        """A whole step."""
        outcome = self.advance(batch, math.inf)
        assert outcome
        return outcome


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a backend will be and take, known before it loads anything."""

    weights: str
    kv: str  # how keys and values are stored
    isa: str
    threads: int
    weight_bytes: int
    head_bytes: int  # the part of those that only rows with logits read
    layer_bytes: int  # the part that every step reads
    expert_bytes: int  # the part of which a step reads the share that it touches
    adapter_bytes: int = 0  # not a part of `weight_bytes`
    fitting_bytes: int = 0  # taken besides, while the first start fits the weights
    layout: Layout

    @property
    def arithmetic(self) -> int:
        """Counts the changes to the bits of an answer. Stored jobs record it."""
        return 2 if self.weights in FLOATING else 3


class ModelBackend(Backend):
    device: Any = None  # its threads, which other backends of its kind may share
    _partial: Outcome | None = None  # of an unfinished step

    def advance(self, batch: Batch, seconds: float) -> Outcome | None:
        so_far = self._partial = self._partial or self._prepare(batch)
        began = time.perf_counter()
        outcome = self.run(batch, seconds) if batch.tokens else Outcome([], 0.0)
        so_far.seconds += time.perf_counter() - began
        if outcome:
            outcome.seconds, outcome.move_seconds = so_far.seconds, so_far.move_seconds
            outcome.failed_moves, self._partial = so_far.failed_moves, None
        return outcome

    def _prepare(self, batch: Batch) -> Outcome:
        """Swaps KV and opens the new sequences, before the pass of the model."""
        began = time.perf_counter()
        failed = [move for move in batch.swap_out if not self.swap_out(move)]
        for group, block in batch.discards:
            self.discard(group, block)
        failed += [move for move in batch.swap_in if not self.swap_in(move)]
        moved = time.perf_counter()
        for opening in batch.openings:
            self.open(opening)
        return Outcome([], time.perf_counter() - moved, moved - began, failed)

    @abstractmethod
    def open(self, opening: NewSequence) -> None: ...

    @abstractmethod
    def run(self, batch: Batch, seconds: float) -> Outcome | None:
        """One pass of the model, or a part of it, as in `advance`."""

    @abstractmethod
    def swap_out(self, move: SwapOp) -> bool: ...

    @abstractmethod
    def swap_in(self, move: SwapOp) -> bool: ...

    @abstractmethod
    def discard(self, group: int, block: int) -> None:
        """Gives up a block's memory until it is next written."""

    def interrupt(self) -> None:
        """Cuts the current step short, from any thread. No step can follow."""

    @abstractmethod
    def close(self) -> None: ...
