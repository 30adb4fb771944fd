"""Spends a step's spare compute on guessed tokens, for as long as they raise its rate."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

from chairlift.grammar.masker import Masker
from chairlift.scheduling.plan import NO_DRAFTS, Drafts
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.speculation.drafter import Drafter
from chairlift.speculation.guesses import DraftToken, Guesses, most_guesses, pays
from chairlift.speculation.ngram import NgramProposer

_FORCED = 0.95  # the model may still spell a grammar's fixed text with other tokens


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
        return Proposal(self._masker.cover(self._choose(decoding, modelled, seconds)), seconds)

    def _choose(
        self, decoding: list[Sequence], modelled: dict[Sequence, list[DraftToken]], spent: float
    ) -> Drafts:
        """Takes the likeliest guesses first. A full step has no cheap rows, so it takes none."""
        cost, cache = self._scheduler.cost, self._scheduler.cache
        step = cost.empty.plus_decodes([len(sequence.tokens) for sequence in decoding])
        expected, seconds = float(len(decoding)), spent + cost.predict(step)
        one_more = step.plus(int(step.context) // step.sequences, 1, 1, sequences=0)
        if not pays(_FORCED, spent + cost.predict(one_more) - seconds, expected, seconds):
            return NO_DRAFTS

        guesses = [modelled.get(sequence) or self._free_guesses(sequence) for sequence in decoding]
        # Each one's next guess, by the chance that it and all before it are accepted.
        offers = [(-each[0][1], index) for index, each in enumerate(guesses) if each]
        heapq.heapify(offers)
        drafts: dict[Sequence, list[int]] = {}
        spare, allowance = cache.available, self._scheduler.pacer.allowance
        while offers:
            negated, index = heapq.heappop(offers)
            sequence, chance = decoding[index], -negated
            length, ahead = len(sequence.tokens), len(drafts.get(sequence, ()))
            if ahead >= most_guesses(sequence):
                continue
            step = step.plus(length + ahead, 1, 1, sequences=0)
            longer = spent + cost.predict(step)
            if longer > allowance or not pays(chance, longer - seconds, expected, seconds):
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

    def _free_guesses(self, sequence: Sequence) -> Guesses:
        """Those that take no model: what a grammar forces, or else what the text said before."""
        try:
            if sequence.guide and (forced := sequence.guide.forced(sequence.tokens)):
                return [(token, _FORCED) for token in forced]
        except Exception as error:
            sequence.fault = error
        if sequence not in self._ngrams:
            self._ngrams[sequence] = NgramProposer(sequence.tokens)
        ngrams = self._ngrams[sequence]
        ngrams.catch_up()
        return ngrams

    def _forget(self, sequence: Sequence) -> None:
        self._ngrams.pop(sequence, None)
