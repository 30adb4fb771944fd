"""Runs a draft model ahead of a step, one guess at a time, for as long as that pays.

Each decoding sequence has a copy here, with the same tokens, sampling and seed. So the draft draws
the noise that the model is going to draw, and a sampled token can be guessed too.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from chairlift.backends.base import Backend
from chairlift.cache.groups import Cache
from chairlift.request import altered
from chairlift.scheduling.batch import SampledToken
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.plan import Chunk, Plan, flatten
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape
from chairlift.speculation.acceptance import AcceptanceRate
from chairlift.speculation.guesses import MAX_DRAFT, DraftToken, Guesses, break_even, most_guesses

_HORIZON = 128  # most steps over which reading a prompt has to pay off
_LIKELY = 0.75  # a guess that is free and this good needs no draft


class DraftSequence(Sequence):
    """Shares the original's list of tokens. What it has `computed` is in the draft's own cache."""

    def __init__(self, original: Sequence, acceptance: AcceptanceRate) -> None:
        params = altered(original.params, logprobs=0, prompt_logprobs=None, lora=None)
        namespace = original.hashes.namespace
        super().__init__(original.tokens, original.limit, params, namespace=namespace)
        self.hashes.owner = original.hashes.owner  # so that no client evicts another's blocks
        self.seed, self.slot = original.seed, original.slot
        self.prompt_length = original.prompt_length
        self.original, self.acceptance = original, acceptance
        self.picks: list[SampledToken] = []  # the latest guesses
        self.checked = 0  # leading tokens that the draft is known to have embeddings for

    @property
    def guesses(self) -> list[DraftToken]:
        return [(token, self.acceptance.chance(logprob)) for token, logprob, _ in self.picks]

    @property
    def chance(self) -> float:
        """That all of its guesses are accepted."""
        return math.prod(chance for _, chance in self.guesses)

    def settle(self) -> None:
        """Keeps the state of the guesses that came true. The last was never run, so it has none."""
        picks, self.picks = self.picks, []
        most = min(self.computed + len(picks), len(self.tokens)) - 1
        for (token, logprob, _), real in zip(picks, self.tokens[self.computed :], strict=False):
            self.acceptance.learn(logprob, token == real)
            if token != real:
                break
            self.computed += 1
        self.computed = min(self.computed, most)


@dataclass
class Drafter:
    backend: Backend
    cache: Cache
    cost: CostModel
    context: int
    vocabulary: int  # the ids that both models have: either may have spare ones beyond
    _copies: dict[Sequence, DraftSequence] = field(default_factory=dict)
    # For greedy requests, and for sampled ones.
    _rates: dict[bool, AcceptanceRate] = field(default_factory=lambda: defaultdict(AcceptanceRate))

    def guess(
        self,
        decoding: list[Sequence],
        pacer: Pacer,
        free_guesses: Callable[[Sequence], Guesses],
        clock: Callable[[], float],
    ) -> dict[Sequence, list[DraftToken]]:
        """`pacer` is the model's. A round is one more guess for each of some sequences."""
        began = clock()
        self._drop_departed()
        for rate in self._rates.values():
            rate.recover()
        step = pacer.cost.empty.plus_decodes(_lengths(decoding))
        expected, seconds = float(len(decoding)), pacer.cost.predict(step)

        def worth_a_round(copies: list[DraftSequence], reading: float = 0.0) -> bool:
            so_far = clock() - began + seconds
            gain = sum(copy.chance * copy.acceptance.typical for copy in copies)
            drafting = self.cost.predict(self.cost.empty.plus_decodes(_lengths(copies)))
            more = drafting + pacer.cost.predict(_one_more_each(step, copies)) - seconds
            pays = gain > break_even(more + reading, expected, so_far)
            return pays and so_far + more <= pacer.allowance

        copies = [self._copy_of(sequence) for sequence in decoding]
        if not worth_a_round(copies):
            return {}
        copies = [c for c in copies if not _likely(free_guesses(c.original)) and self._follow(c)]
        if not copies or not worth_a_round(copies, sum(map(self._reading, copies))):
            return {}
        room = pacer.allowance - pacer.cost.predict(_one_more_each(step, copies))
        self._catch_up(copies, pacer.budget, room)
        guessing = copies
        for depth in range(1, MAX_DRAFT + 1):
            guessing = [copy for copy in guessing if len(copy.picks) == depth]
            step = _one_more_each(step, guessing)
            expected += sum(copy.chance for copy in guessing)
            seconds = pacer.cost.predict(step)
            guessing = [copy for copy in guessing if depth < most_guesses(copy)]
            guessing = [copy for copy in guessing if self.cache.try_grow(copy.hashes, depth + 1)]
            if not guessing or not worth_a_round(guessing):
                break
            self._run({c: (len(c.tokens) + depth - 1, [c.picks[-1][0]]) for c in guessing})
        return {copy.original: copy.guesses for copy in copies}

    def _drop_departed(self) -> None:
        for sequence, copy in list(self._copies.items()):
            if sequence.slot != copy.slot:
                self.cache.release(self._copies.pop(sequence).hashes)

    def _copy_of(self, sequence: Sequence) -> DraftSequence:
        if sequence not in self._copies:
            greedy = not sequence.params.temperature
            self._copies[sequence] = DraftSequence(sequence, self._rates[greedy])
        copy = self._copies[sequence]
        if copy.picks:
            copy.settle()
            self.cache.commit(copy.hashes, copy.computed)
        return copy

    def _follow(self, copy: DraftSequence) -> bool:
        """Takes the memory for its first guess, if the draft can run it at all."""
        if not len(copy.tokens) < len(copy.tokens) + most_guesses(copy) <= self.context:
            return False
        if max([0, *copy.tokens[copy.checked :], *copy.params.logit_bias]) >= self.vocabulary:
            return False
        copy.checked = len(copy.tokens)
        if copy.opened_in is None:
            copy.computed = self.cache.adopt(copy.hashes, copy.reusable)
        return self.cache.try_grow(copy.hashes, guesses=1)

    def _reading(self, copy: DraftSequence) -> float:
        """What reading the tokens that it lacks costs, for each step that is to gain from it."""
        if copy.pending <= MAX_DRAFT:
            return 0.0
        seconds = self.cost.predict(self.cost.empty.plus(copy.computed, copy.pending, 1))
        return seconds / min(copy.limit - len(copy.tokens), _HORIZON)

    def _catch_up(self, copies: list[DraftSequence], budget: int, seconds: float) -> None:
        """Runs what each lacks, as far as a step has room. Those that get to the end guess once."""
        furthest = max(copy.computed for copy in copies)
        rows = bisect_right(
            range(1, budget + 1),
            seconds,
            key=lambda rows: self.cost.predict(self.cost.empty.plus(furthest, rows, 1)),
        )
        runs = {}
        for copy in sorted(copies, key=lambda copy: copy.pending):
            if tokens := copy.tokens[copy.computed : copy.computed + rows]:
                runs[copy] = copy.computed, tokens
                copy.computed += len(tokens)
                rows -= len(tokens)
        self._run(runs)
        for copy in runs:
            if not copy.picks:
                copy.computed = min(copy.computed, copy.reusable)
                self.cache.commit(copy.hashes, copy.computed)

    def _run(self, runs: dict[DraftSequence, tuple[int, list[int]]]) -> None:
        """One pass of the draft, over some tokens of each from a position on.

        The last known token counts as a guess, since it is run again if the model makes no step.
        """
        if not runs:
            return
        plan, guessing = Plan(self.cost.empty), []
        for copy, (start, tokens) in runs.items():
            end = start + len(tokens)
            sampled = 1 if end >= len(copy.tokens) else 0
            self.cache.publish(copy.hashes, start, min(end, copy.reusable), end)
            plan.chunks.append(Chunk(copy, copy.slot, start, tokens, 0, sampled, False))
            plan.shape = plan.shape.plus(start, len(tokens), sampled)
            if sampled:
                guessing.append(copy)
        outcome = self.backend.execute(flatten(plan, self.cache, spare_slot=0))
        self.cost.observe(plan.shape, outcome.seconds)
        for copy, pick in zip(guessing, outcome.picks, strict=True):
            if 0 <= pick[0] < self.vocabulary:
                copy.picks.append(pick)


def _likely(guesses: Guesses) -> bool:
    return len(guesses) > 0 and guesses[0][1] >= _LIKELY


def _lengths(sequences: Iterable[Sequence]) -> list[int]:
    return [len(sequence.tokens) for sequence in sequences]


def _one_more_each(step: Shape, copies: list[DraftSequence]) -> Shape:
    for length in _lengths(copies):
        step = step.plus(length, 1, 1, sequences=0)
    return step
