"""The scheduler's side of a step: which sequence each part of the batch belongs to."""

from dataclasses import dataclass, field
from typing import NamedTuple

from chairlift.cache.groups import Cache
from chairlift.scheduling.batch import Batch, Move, Opening, Pick
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape


class Chunk(NamedTuple):
    """A decode is one known token, followed by any guesses at the ones after it."""

    sequence: Sequence
    slot: int | None
    start: int
    tokens: list[int]
    scored: int
    sampled: int
    decode: bool

    @property
    def draft(self) -> list[int]:
        return self.tokens[1:] if self.decode else []


@dataclass(slots=True)
class Plan:
    shape: Shape
    chunks: list[Chunk] = field(default_factory=list)  # decodes first
    swap_out: dict[Sequence, Move] = field(default_factory=dict)
    swap_in: dict[Sequence, Move] = field(default_factory=dict)
    preempted: dict[Sequence, int | None] = field(default_factory=dict)  # with the slots they left


class Progress(NamedTuple):
    """What a step gave one sequence."""

    sequence: Sequence
    scored: list[Pick]
    sampled: list[Pick]


def flatten(plan: Plan, cache: Cache, spare_slot: int) -> Batch:
    """A prompt that is run ahead of a free slot takes the spare one."""
    batch = Batch(plan.shape, swap_out=[*plan.swap_out.values()], swap_in=[*plan.swap_in.values()])
    batch.discards, outputs = cache.discards(), 0
    for sequence, own_slot, start, tokens, scored, sampled, _ in plan.chunks:
        slot = spare_slot if own_slot is None else own_slot
        batch.edits += cache.edits(sequence.hashes, slot, everything=sequence.opened_in != slot)
        if sequence.opened_in != slot:
            sequence.opened_in = slot
            state = (sequence.params, sequence.seed, sequence.tokens[:], sequence.prompt_length)
            batch.openings.append(Opening(slot, *state, sequence.boundary))
        batch.add(slot, start, tokens, scored, sampled)
        if sampled and sequence.guide:
            masks = sequence.masks[:sampled]
            batch.masks += [item for item in enumerate(masks, outputs + scored) if item[1]]
        outputs += scored + sampled
    return batch
