"""Spends a step's spare compute on guessed tokens, for as long as they raise its rate."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple

from chairlift.cache.groups import Cache
from chairlift.scheduling.lookup import Lookup
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape

MAX_DRAFT = 16
_CAUTION = 1.15  # a guess has to pay this much more than it costs, since its chance is an estimate
_FORCED = 0.95  # the model may still spell a grammar's fixed text with other tokens

Guess = tuple[int, float]  # a token, and the chance that it is right if those before it were


class Proposal(NamedTuple):
    """What a draft model has guessed ahead of a step, and the time that this took from it."""

    guesses: Mapping[Sequence, list[Guess]] = MappingProxyType({})
    seconds: float = 0.0


NO_PROPOSAL = Proposal()


def pays(more_tokens: float, more_seconds: float, tokens: float, seconds: float) -> bool:
    """Whether a step that expects `tokens` in `seconds` gets a higher rate from this addition."""
    return more_tokens * seconds > _CAUTION * more_seconds * tokens


def choose_drafts(
    decoding: list[Sequence], step: Shape, pacer: Pacer, cache: Cache, proposal: Proposal
) -> dict[Sequence, list[int]]:
    """Takes the likeliest guesses first. A full step has no cheap rows, so it takes none."""

    def duration(shape: Shape) -> float:
        return proposal.seconds + pacer.cost.predict(shape)

    drafts: dict[Sequence, list[int]] = {}
    expected, seconds = float(len(decoding)), duration(step)
    one_more = duration(step.plus(int(step.context) // step.sequences, 1, 1, sequences=0))
    if not pays(_FORCED, one_more - seconds, expected, seconds):
        return drafts
    spare, allowance = cache.available, pacer.allowance
    offers = (_offers(sequence, proposal.guesses.get(sequence)) for sequence in decoding)
    for chance, sequence, token in heapq.merge(*offers, key=lambda offer: -offer[0]):
        hashes, length, guesses = (
            sequence.hashes,
            len(sequence.tokens),
            len(drafts.get(sequence, ())),
        )
        larger = step.plus(length + guesses, 1, 1, sequences=0)
        longer = duration(larger)
        spare -= cache.bytes_needed(hashes, length, guesses=guesses + 1)
        spare += cache.bytes_needed(hashes, length, guesses=guesses) if guesses else 0
        if not pays(chance, longer - seconds, expected, seconds) or longer > allowance or spare < 0:
            break
        drafts.setdefault(sequence, []).append(token)
        step, seconds, expected = larger, longer, expected + chance
    return drafts


def free_guesses(sequence: Sequence) -> Iterator[Guess]:
    """Those that take no model: what a grammar forces, or else what the text has said before."""
    try:
        if sequence.guide and (forced := sequence.guide.forced(sequence.tokens)):
            return ((token, _FORCED) for token in forced)
    except Exception as error:
        sequence.fault = error
    sequence.lookup = sequence.lookup or Lookup(sequence.tokens)
    return sequence.lookup.guesses()


def most_guesses(sequence: Sequence) -> int:
    return min(MAX_DRAFT, sequence.limit - len(sequence.tokens) - 1)


def _offers(
    sequence: Sequence, proposed: list[Guess] | None
) -> Iterator[tuple[float, Sequence, int]]:
    """A sequence's guesses, each with the chance that it and all before it are accepted."""
    reached = 1.0
    for token, chance in islice(proposed or free_guesses(sequence), most_guesses(sequence)):
        reached *= chance
        yield reached, sequence, token
