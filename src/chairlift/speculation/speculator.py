"""Spends a step's spare compute on guessed tokens, for as long as they raise its rate."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

from chairlift.grammar.masker import Masker
from chairlift.scheduling.plan import NO_DRAFTS, Drafts
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.speculation.drafter import Drafter
from chairlift.speculation.guesses import DraftToken, Guesses, break_even, most_guesses
from chairlift.speculation.ngram import NgramProposer

_FORCED = 0.95  # the model may still spell a grammar's fixed text with other tokens
_LOOKUP_STAKE = 2e-4  # seconds that have to be at stake for each lookup: a hundred times its cost
_LEAST_LOOKUPS = 8


class Proposal(NamedTuple):
    drafts: Drafts = NO_DRAFTS
    seconds: float = 0.0  # that a draft model has taken from the step


class Speculator:
    def __init__(
        self, scheduler: Scheduler, masker: Masker, drafter: Drafter | None = None
    ) -> None:
        self.drafter = drafter
        self._scheduler, self._masker = scheduler, masker
        self._ngrams: dict[Sequence, NgramProposer] = {}
        self._latest = NO_DRAFTS
        self._turn = 0
        scheduler.on_end.append(self._forget)

    def propose(self, clock: Callable[[], float]) -> Proposal:
        """Drafts for the coming step, with their masks. A prompt leaves no compute to spare."""
        scheduler = self._scheduler
        if scheduler.options.speculate == "off":
            return Proposal()
        ready = scheduler.ready()
        decoding = [sequence for sequence in ready if sequence.slot is not None]
        if not decoding or not all(sequence.decoding for sequence in ready):
            return Proposal()
        modelled, seconds = {}, 0.0
        if self.drafter:
            began = clock()
            modelled = self.drafter.guess(decoding, scheduler.pacer, self._free_guesses, clock)
            seconds = clock() - began if modelled else 0.0
        self._latest = self._choose(decoding, modelled, seconds)
        return Proposal(self._masker.cover(self._latest), seconds)

    def _choose(
        self, decoding: list[Sequence], modelled: dict[Sequence, list[DraftToken]], spent: float
    ) -> Drafts:
        """Takes the likeliest guesses first. A full step has no cheap rows, so it takes none."""
        cost, cache = self._scheduler.cost, self._scheduler.cache
        step = cost.empty.plus_decodes([len(sequence.tokens) for sequence in decoding])
        expected, seconds = float(len(decoding)), spent + cost.predict(step)
        one_more = step.plus(int(step.context) // step.sequences, 1, 1, sequences=0)
        least_chance = break_even(spent + cost.predict(one_more) - seconds, expected, seconds)
        if least_chance >= _FORCED:
            return NO_DRAFTS

        at_stake = seconds * (1 - least_chance)  # roughly what a right guess for each would save
        guessing = decoding if modelled else self._worth_a_lookup(decoding, at_stake)
        guesses = [modelled.get(sequence) or self._free_guesses(sequence) for sequence in guessing]
        # Each one's next guess, by the chance that it and all before it are accepted.
        offers = [(-each[0][1], index) for index, each in enumerate(guesses) if each]
        heapq.heapify(offers)
        drafts: dict[Sequence, list[int]] = {}
        spare, allowance = cache.available, self._scheduler.pacer.allowance
        while offers:
            negated, index = heapq.heappop(offers)
            sequence, chance = guessing[index], -negated
            length, ahead = len(sequence.tokens), len(drafts.get(sequence, ()))
            if ahead >= most_guesses(sequence):
                continue
            step = step.plus(length + ahead, 1, 1, sequences=0)
            longer = spent + cost.predict(step)
            if longer > allowance or chance <= break_even(longer - seconds, expected, seconds):
                break
            spare -= cache.bytes_needed(sequence.hashes, length, guesses=ahead + 1)
            if ahead:  # the earlier guesses have been counted
                spare += cache.bytes_needed(sequence.hashes, length, guesses=ahead)
            if spare < 0:
                break
            drafts.setdefault(sequence, []).append(guesses[index][ahead][0])
            seconds, expected = longer, expected + chance
            if ahead + 1 < len(guesses[index]):
                heapq.heappush(offers, (-chance * guesses[index][ahead + 1][1], index))
        return drafts

    def _worth_a_lookup(self, decoding: list[Sequence], at_stake: float) -> list[Sequence]:
        """Where guesses can gain little, those with no guide and no recent draft take turns."""
        period = math.ceil(len(decoding) / max(at_stake / _LOOKUP_STAKE, _LEAST_LOOKUPS))
        self._turn = (self._turn + 1) % period
        due = {*decoding[self._turn :: period], *self._latest}
        return [sequence for sequence in decoding if sequence in due or sequence.guide]

    def _free_guesses(self, sequence: Sequence) -> Guesses:
        """Those that take no model: what a grammar forces, or else what the text said before."""
        try:
            if sequence.guide and (forced := sequence.guide.forced(sequence.tokens)):
                return [(token, _FORCED) for token in forced]
        except BaseException as error:
            sequence.fault = error
        if sequence not in self._ngrams:
            self._ngrams[sequence] = NgramProposer(sequence.tokens)
        ngrams = self._ngrams[sequence]
        ngrams.catch_up()
        return ngrams

    def _forget(self, sequence: Sequence) -> None:
        self._ngrams.pop(sequence, None)
