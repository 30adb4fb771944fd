"""The scheduler's side of a step: which sequence each part of the batch belongs to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal, NamedTuple

from chairlift.cache.groups import Cache
from chairlift.scheduling.batch import Batch, Encoding, NewSequence, SampledToken, SwapOp
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape

WorkKind = Literal["prefill", "decode", "speculation", "preemption"]
Drafts = Mapping[Sequence, list[int]]  # guesses at the tokens after each one's last
NO_DRAFTS: Drafts = MappingProxyType({})


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step. A decode is its last token, followed by any draft."""

    sequence: Sequence
    slot: int | None
    start: int
    tokens: list[int]
    scored: int  # rows that give the logprob of the prompt's next token
    sampled: int  # rows after those, that give a new token
    decode: bool


@dataclass(slots=True)
class Plan:
    shape: Shape
    chunks: list[Chunk] = field(default_factory=list)  # decodes first
    prefill_rows: int = 0
    has_streams: bool = False  # whether any running sequence decodes, in this step or not
    started: int = 0  # sequences that were waiting until this step
    swap_out: dict[Sequence, SwapOp] = field(default_factory=dict)
    swap_in: dict[Sequence, SwapOp] = field(default_factory=dict)
    preempted: dict[Sequence, int | None] = field(default_factory=dict)  # with the slots they left
    encoding: Encoding | None = None
    encodes_for: Sequence | None = None

    def add_decodes(self, decoding: list[Sequence], drafts: Drafts, cache: Cache) -> None:
        self.shape = self.shape.plus_decodes([len(sequence.tokens) for sequence in decoding])
        for sequence in decoding:
            start, tokens = sequence.computed, sequence.tokens[-1:]
            if drafts and (draft := drafts.get(sequence)):
                tokens += draft
                cache.grow(sequence.hashes, len(draft))
                self.shape = self.shape.plus(start + 1, len(draft), len(draft), sequences=0)
            cache.publish(sequence.hashes, start, start + 1, start + len(tokens))
            self.chunks.append(Chunk(sequence, sequence.slot, start, tokens, 0, len(tokens), True))

    def add_prefill(self, sequence: Sequence, rows: int, cache: Cache) -> None:
        start, end = sequence.computed, sequence.computed + rows
        sampled = 1 if end == len(sequence.tokens) else 0
        scored = max(end - sampled - max(start, sequence.reusable), 0)
        tokens = sequence.tokens[start:end]
        cache.publish(sequence.hashes, start, end, end)
        self.chunks.append(
            Chunk(sequence, sequence.slot, start, tokens, scored, sampled, sequence.decoding)
        )
        self.shape = self.shape.plus(start, rows, scored + sampled)
        self.prefill_rows += rows

    def divide(
        self, picks: list[SampledToken]
    ) -> Iterator[tuple[Chunk, list[SampledToken], list[SampledToken]]]:
        """Each chunk, with what the backend scored and sampled for it."""
        end = 0
        for chunk in self.chunks:
            start, middle = end, end + chunk.scored
            end = middle + chunk.sampled
            yield chunk, picks[start:middle], picks[middle:end]


class Progress(NamedTuple):
    """What a step gave one sequence."""

    sequence: Sequence
    scored: list[SampledToken]
    sampled: list[SampledToken]


def flatten(plan: Plan, cache: Cache, spare_slot: int) -> Batch:
    """The plan as a backend sees it. A prompt that runs ahead of a free slot takes the spare."""
    batch = Batch(plan.shape, swap_out=[*plan.swap_out.values()], swap_in=[*plan.swap_in.values()])
    batch.discards, batch.encoding, outputs = cache.discards(), plan.encoding, 0
    for chunk in plan.chunks:
        sequence = chunk.sequence
        slot = spare_slot if chunk.slot is None else chunk.slot
        is_new = sequence.opened_in != slot
        if is_new:
            sequence.opened_in = slot
            state = (sequence.params, sequence.seed, sequence.tokens[:], sequence.prompt_length)
            batch.openings.append(NewSequence(slot, *state, sequence.boundary))
        batch.edits += cache.edits(sequence.hashes, slot, is_new)
        batch.add(slot, chunk.start, chunk.tokens, chunk.scored, chunk.sampled)
        if sequence.masks:
            masks = enumerate(sequence.masks[: chunk.sampled], outputs + chunk.scored)
            batch.masks += [(output, mask) for output, mask in masks if mask]
        outputs += chunk.scored + chunk.sampled
    return batch
