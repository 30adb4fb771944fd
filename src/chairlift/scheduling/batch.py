"""What a backend sees of a step: flat lists, and no sequence."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from chairlift.cache.pool import blocks_for
from chairlift.request import SamplingParams
from chairlift.scheduling.shape import Shape

# A token, its logprob, and the likeliest alternatives with theirs.
Pick = tuple[int, float, list[tuple[int, float]]]


class Opening(NamedTuple):
    """A slot's new occupant. The backend keeps all this, so that later steps send only news."""

    slot: int
    params: SamplingParams
    seed: int
    tokens: list[int]
    prompt_length: int


@dataclass(eq=False, frozen=True)
class Move:
    """Blocks to copy to or from these places in the scratch file."""

    blocks: list[int]
    places: list[int]


@dataclass(slots=True)
class Batch:
    """Swaps out, then swaps in, then one pass over all the tokens.

    A chunk is one sequence's run of tokens. Its last rows give output: `scored` of them the
    logprob of the token that follows, and then `sampled` of them a new token.
    """

    shape: Shape
    tokens: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # these five have an item for each chunk
    starts: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    scored: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    openings: list[Opening] = field(default_factory=list)
    edits: list[int] = field(default_factory=list)  # to block tables: slot, index, block, ...
    masks: list[tuple[int, bytes]] = field(default_factory=list)  # allowed tokens, by output
    swap_out: list[Move] = field(default_factory=list)
    swap_in: list[Move] = field(default_factory=list)

    def add(self, slot: int, start: int, tokens: list[int], scored: int, sampled: int) -> None:
        self.tokens += tokens
        self.lengths.append(len(tokens))
        self.starts.append(start)
        self.slots.append(slot)
        self.scored.append(scored)
        self.sampled.append(sampled)


@dataclass
class Outcome:
    picks: list[Pick]  # one for each row with output
    seconds: float  # apart from the moves
    move_seconds: float = 0.0
    failed_moves: list[Move] = field(default_factory=list)
    touched: float | None = None  # the share of the experts that was read


def trial_batch(
    empty: Shape, runs: Iterable[tuple[list[int], int]], blocks: int, scoring: bool = False
) -> Batch:
    """For measuring a backend that has no requests: each list of tokens from its start on.

    Runs that the pool has no room for are left out.
    """
    batch, used = Batch(empty), 0
    for slot, (tokens, start) in enumerate(runs):
        if used + (needed := blocks_for(len(tokens))) <= blocks:
            rows = len(tokens) - start
            batch.openings.append(Opening(slot, SamplingParams(), 0, tokens, len(tokens)))
            batch.edits += [x for index in range(needed) for x in (slot, index, used + index)]
            batch.add(slot, start, tokens[start:], scoring * (rows - 1), 1)
            batch.shape = batch.shape.plus(start, rows, 1 + batch.scored[-1])
            used += needed
    return batch
