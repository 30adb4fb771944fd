"""What the backends with a real model have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from chairlift.cache.layout import Layout
from chairlift.graph.graph import Graph
from chairlift.scheduling.batch import Batch, Move, Opening, Outcome

FLOATING = ("float32", "bf16")


class Backend(Protocol):
    def execute(self, batch: Batch) -> Outcome: ...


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
    adapter_bytes: int = 0  # besides all those
    fitting_bytes: int = 0  # for a while, at the first start
    layout: Layout

    @property
    def arithmetic(self) -> int:
        """Counts the changes to the bits of an answer. Stored jobs record it."""
        return 2 if self.weights in FLOATING else 3


class Turn(NamedTuple):
    """A step that would take longer stops between two ops, until `next` gives it more seconds."""

    seconds: float
    next: Callable[[], float]


class ModelBackend(ABC):
    turn: Turn | None = None  # for the coming step, if other models share the threads

    @abstractmethod
    def sibling(
        self, graph: Graph, footprint: Footprint, blocks: int, max_model_len: int
    ) -> "ModelBackend":
        """Another model on the same threads, for steps that take turns with this one's."""

    def execute(self, batch: Batch) -> Outcome:
        began = time.perf_counter()
        failed = [move for move in batch.swap_out if not self.swap_out(move)]
        for group, block in batch.discards:
            self.discard(group, block)
        failed += [move for move in batch.swap_in if not self.swap_in(move)]
        moved = time.perf_counter()
        for opening in batch.openings:
            self.open(opening)
        outcome = self.run(batch) if batch.tokens else Outcome([], 0.0)
        outcome.seconds, outcome.move_seconds = time.perf_counter() - moved, moved - began
        outcome.failed_moves = failed
        return outcome

    @abstractmethod
    def open(self, opening: Opening) -> None: ...

    @abstractmethod
    def run(self, batch: Batch) -> Outcome:
        """One pass of the model."""

    @abstractmethod
    def swap_out(self, move: Move) -> bool: ...

    @abstractmethod
    def swap_in(self, move: Move) -> bool: ...

    @abstractmethod
    def discard(self, group: int, block: int) -> None:
        """Gives up a block's memory until it is next written."""

    def interrupt(self) -> None:  # noqa: B027  (optional)
        """Cuts the current step short, from any thread. No step can follow."""

    @abstractmethod
    def close(self) -> None: ...
