"""Spends a step's spare compute on guessed tokens, for as long as they raise its rate."""

import heapq
from collections.abc import Iterator
from itertools import islice

from chairlift.cache.interface import Cache
from chairlift.scheduling.lookup import Lookup
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape

MAX_DRAFT = 16
_CAUTION = 1.15  # a guess has to pay this much more than it costs, since its chance is an estimate
_FORCED = 0.95  # the model may still spell a grammar's fixed text with other tokens


def choose_drafts(
    decoding: list[Sequence], step: Shape, pacer: Pacer, cache: Cache
) -> dict[Sequence, list[int]]:
    """Takes the likeliest guesses first. A full step has no cheap rows, so it takes none."""
    drafts: dict[Sequence, list[int]] = {}
    expected, seconds = float(len(decoding)), pacer.cost.predict(step)
    one_more = pacer.cost.predict(step.plus(int(step.context) // step.sequences, 1, 1, sequences=0))
    if _CAUTION * (one_more - seconds) * expected > _FORCED * seconds:
        return drafts
    spare = cache.available
    offers = heapq.merge(*map(_offers, decoding), key=lambda offer: -offer[0])
    for chance, sequence, token in offers:
        position = len(sequence.tokens) + len(drafts.get(sequence, ()))
        larger = step.plus(position, 1, 1, sequences=0)
        longer = pacer.cost.predict(larger)
        spare -= cache.shortfall(sequence.keys, position + 1) - cache.shortfall(
            sequence.keys, position
        )
        pays = chance * seconds > _CAUTION * (longer - seconds) * expected
        if not pays or longer > pacer.allowance or spare < 0:
            break
        drafts.setdefault(sequence, []).append(token)
        step, seconds, expected = larger, longer, expected + chance
    return drafts


def _offers(sequence: Sequence) -> Iterator[tuple[float, Sequence, int]]:
    """A sequence's guesses, each with the chance that it and all before it are accepted."""
    if sequence.guide and (forced := sequence.guide.forced(sequence.tokens)):
        guesses: Iterator[tuple[int, float]] = ((token, _FORCED) for token in forced)
    else:
        sequence.lookup = sequence.lookup or Lookup(sequence.tokens)
        guesses = sequence.lookup.guesses()
    reached = 1.0
    for token, chance in islice(guesses, min(MAX_DRAFT, sequence.limit - len(sequence.tokens) - 1)):
        reached *= chance
        yield reached, sequence, token
