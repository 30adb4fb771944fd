"""The boundary between the scheduler and a backend: a plan goes in, and an outcome comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from chairlift.scheduling.cost import Shape
from chairlift.scheduling.sequence import Sequence

# A token, its logprob, and the likeliest alternatives with theirs.
Pick = tuple[int, float, list[tuple[int, float]]]


class Chunk(NamedTuple):
    """A run of one sequence's tokens. Its last rows score `targets`, then sample `samples` times.

    A decode is one known token, followed by any guesses at the ones after it.
    """

    sequence: Sequence
    slot: int | None
    start: int
    tokens: list[int]
    targets: list[int]
    samples: int
    decode: bool

    @property
    def draft(self) -> list[int]:
        return self.tokens[1:] if self.decode else []


class Move(NamedTuple):
    """Blocks to copy to or from these places in the scratch file."""

    sequence: Sequence
    blocks: list[int]
    places: list[int]


class Plan(NamedTuple):
    """One step: swaps out, then swaps in, then the chunks as one batch, decodes first."""

    chunks: list[Chunk]
    shape: Shape
    swap_out: list[Move]
    swap_in: list[Move]
    preempted: list[tuple[Sequence, int | None]]  # with the slots that they left


@dataclass
class Outcome:
    picks: list[list[Pick]]  # for each chunk, one for each row with output
    seconds: float  # apart from the moves
    move_seconds: float = 0.0
    failed_moves: list[Move] = field(default_factory=list)


class Progress(NamedTuple):
    """What a step gave one sequence."""

    sequence: Sequence
    scored: list[Pick]
    sampled: list[Pick]
