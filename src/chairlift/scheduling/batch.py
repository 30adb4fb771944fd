"""What a backend sees of a step: flat lists, and no sequence."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chairlift.cache.layout import Layout, blocks_for
from chairlift.pictures.tile import Tile
from chairlift.request import SamplingParams
from chairlift.scheduling.shape import Shape

# A token, its logprob, and the likeliest alternatives with theirs.
SampledToken = tuple[int, float, list[tuple[int, float]]]


class NewSequence(NamedTuple):
    """A slot's new occupant. The backend keeps all this, so that later steps send only news."""

    slot: int
    params: SamplingParams
    seed: int
    tokens: list[int]
    prompt_length: int
    boundary: int = 0  # where the second part of its text begins


@dataclass(eq=False, frozen=True)
class SwapOp:
    """Copies to or from the scratch file: a group, its block, a part of that, and its place."""

    parts: list[tuple[int, int, int, int]]


class Keyed(NamedTuple):
    group: int
    block: int
    key: bytes


@dataclass(eq=False, frozen=True)
class Read:
    """Fills blocks from the stored prefixes. It goes on beside the steps, until one reports it."""

    blocks: list[Keyed]


class FeatureRows(NamedTuple):
    """A run of a step's rows that belongs to one tile."""

    first: int
    values: Any  # a row of floats for each
    stand_in: int  # the token at which tables are read for them
    last_seen: int  # the position up to which they look ahead, in the layers that let them


class Encoding(NamedTuple):
    """The tower works on a tile after the pass of the model, `until` the step has taken so long."""

    tile: Tile
    until: float
    rate: float  # the seconds that a multiply-add is expected to take


class Encoded(NamedTuple):
    features: Any  # once the tile is done: a row of floats for each token
    seconds: float
    rate: float  # as it turned out
    error: Exception | None = None


@dataclass(slots=True)
class Batch:
    """Swaps out, discards, swaps in, and then makes one pass over all the tokens.

    Reads are cancelled before all that. Saves are copied, and new reads begin, after it.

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
    openings: list[NewSequence] = field(default_factory=list)
    edits: list[int] = field(default_factory=list)  # to block tables: slot, group, index, block
    masks: list[tuple[int, bytes]] = field(default_factory=list)  # allowed tokens, by output
    swap_out: list[SwapOp] = field(default_factory=list)
    discards: list[tuple[int, int]] = field(default_factory=list)  # groups and unused blocks
    swap_in: list[SwapOp] = field(default_factory=list)
    cancelled: list[Read] = field(default_factory=list)
    saves: list[Keyed] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    features: list[FeatureRows] = field(default_factory=list)
    coordinates: list[tuple[int, Any]] = field(default_factory=list)  # for RoPE, from a row on
    encoding: Encoding | None = None

    def add(self, slot: int, start: int, tokens: list[int], scored: int, sampled: int) -> None:
        self.tokens += tokens
        self.lengths.append(len(tokens))
        self.starts.append(start)
        self.slots.append(slot)
        self.scored.append(scored)
        self.sampled.append(sampled)


@dataclass
class Outcome:
    picks: list[SampledToken]  # one for each row with output
    seconds: float  # apart from the moves and the tower
    move_seconds: float = 0.0
    failed_moves: list[SwapOp] = field(default_factory=list)
    touched: float | None = None  # the share of the experts that was read
    reads: dict[Read, float | None] = field(default_factory=dict)  # ended: seconds, or it failed
    vectors: Iterable[Any] = ()  # in place of picks, from a model that does not generate
    encoded: Encoded | None = None


def trial_batch(
    empty: Shape,
    runs: Iterable[tuple[list[int], int]],
    layout: Layout,
    blocks: int,
    scoring: bool = False,
) -> Batch:
    """For measuring a backend that has no requests: each list of tokens from its start on.

    Runs that a pool of so many blocks has no room for are left out.
    """
    batch, used = Batch(empty), 0
    for tokens, start in runs:
        slot, needed, rows = len(batch.slots), blocks_for(len(tokens)), len(tokens) - start
        size = (used + needed) * layout.block_bytes + (slot + 1) * layout.state_bytes
        if size > layout.capacity(blocks):
            continue
        batch.openings.append(NewSequence(slot, SamplingParams(), 0, tokens, len(tokens)))
        for group, (_, _, recurrent) in enumerate(layout.groups):
            ends = {len(tokens) - 1, start - 1} - {-1}
            table = dict.fromkeys(ends, slot) if recurrent else {i: used + i for i in range(needed)}
            batch.edits += [x for entry in table.items() for x in (slot, group, *entry)]
        batch.add(slot, start, tokens[start:], scoring * (rows - 1), 1)
        batch.shape = batch.shape.plus(start, rows, 1 + batch.scored[-1])
        used += needed
    return batch
