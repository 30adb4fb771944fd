"""Runs a draft model ahead of a step, one guess at a time, for as long as that pays.

Each decoding sequence has a shadow here, with the same tokens, sampling and seed. So the draft
draws the noise that the model is going to draw, and a sampled token can be guessed too.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from chairlift.backends.base import Backend
from chairlift.cache.groups import Cache
from chairlift.request import altered
from chairlift.scheduling.agreement import Agreement
from chairlift.scheduling.batch import Pick
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.plan import Chunk, Plan, flatten
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape
from chairlift.scheduling.speculation import (
    MAX_DRAFT,
    NO_PROPOSAL,
    Guess,
    Proposal,
    free_guesses,
    most_guesses,
    pays,
)

_HORIZON = 128  # most steps over which reading a prompt has to pay off
_LIKELY = 0.75  # a guess that is free and this good needs no draft


@dataclass(eq=False)
class _Shadow:
    own: Sequence
    agreement: Agreement
    picks: list[Pick] = field(default_factory=list)  # the latest guesses
    checked: int = 0  # leading tokens that the draft is known to have embeddings for

    @property
    def guesses(self) -> list[Guess]:
        return [(token, self.agreement.chance(logprob)) for token, logprob, _ in self.picks]

    @property
    def next_chance(self) -> float:
        """That one more guess would be accepted, with all those before it."""
        return math.prod(chance for _, chance in self.guesses) * self.agreement.typical

    def settle(self) -> None:
        """Keeps the state of the guesses that came true. The last was never run, so it has none."""
        own, picks, self.picks = self.own, self.picks, []
        most = min(own.computed + len(picks), len(own.tokens)) - 1
        for (token, logprob, _), real in zip(picks, own.tokens[own.computed :], strict=False):
            self.agreement.learn(logprob, token == real)
            if token != real:
                break
            own.computed += 1
        own.computed = min(own.computed, most)


@dataclass
class Drafter:
    backend: Backend
    cache: Cache
    cost: CostModel
    context: int
    vocabulary: int  # the ids that both models have: either may have spare ones beyond
    _shadows: dict[Sequence, _Shadow] = field(default_factory=dict)
    _agreements: dict[bool, Agreement] = field(default_factory=lambda: defaultdict(Agreement))

    def propose(self, scheduler: Scheduler, clock: Callable[[], float]) -> Proposal:
        began, running, pacer = clock(), scheduler.running, scheduler.pacer
        self._drop_departed()
        if not running or not all(s.decoding and s.slot is not None for s in running):
            return NO_PROPOSAL
        if guided := [sequence for sequence in running if sequence.guide]:
            scheduler.masks.make({sequence: [] for sequence in guided})
            if any(sequence.late for sequence in guided):  # another thread has its guide
                return NO_PROPOSAL
        for agreement in self._agreements.values():
            agreement.recover()
        step = scheduler.cost.empty.plus_decodes([len(sequence.tokens) for sequence in running])
        expected, seconds = float(len(running)), scheduler.cost.predict(step)

        def worth_a_round(shadows: dict[Sequence, _Shadow], reading: float = 0.0) -> bool:
            spent, gain = clock() - began, sum(each.next_chance for each in shadows.values())
            drafting = self.cost.predict(self.cost.empty.plus_decodes(_lengths(shadows)))
            more = drafting + scheduler.cost.predict(_one_more_each(step, shadows)) - seconds
            return spent + seconds + more <= pacer.allowance and pays(
                gain, more + reading, expected, spent + seconds
            )

        shadows = {sequence: self._shadow(sequence) for sequence in running}
        if not worth_a_round(shadows):
            return NO_PROPOSAL
        shadows = {s: each for s, each in shadows.items() if self._can_follow(s, each)}
        if not shadows or not worth_a_round(shadows, sum(map(self._reading, shadows.values()))):
            return NO_PROPOSAL
        room = pacer.allowance - scheduler.cost.predict(_one_more_each(step, shadows))
        self._catch_up(list(shadows.values()), pacer.budget, room)
        guessing = shadows
        for depth in range(1, MAX_DRAFT + 1):
            guessing = {s: each for s, each in guessing.items() if len(each.picks) == depth}
            step = _one_more_each(step, guessing)
            expected += sum(each.next_chance / each.agreement.typical for each in guessing.values())
            seconds = scheduler.cost.predict(step)
            guessing = {
                s: each
                for s, each in guessing.items()
                if depth < most_guesses(s) and self._grow(each.own, depth + 1)
            }
            if not guessing or not worth_a_round(guessing):
                break
            self._run(
                {
                    each: (len(each.own.tokens) + depth - 1, [each.picks[-1][0]])
                    for each in guessing.values()
                }
            )
        return Proposal({s: each.guesses for s, each in shadows.items()}, clock() - began)

    def _drop_departed(self) -> None:
        for sequence, shadow in list(self._shadows.items()):
            if sequence.slot != shadow.own.slot:
                self.cache.release(self._shadows.pop(sequence).own.hashes)

    def _shadow(self, sequence: Sequence) -> _Shadow:
        if (shadow := self._shadows.get(sequence)) is None:
            params = altered(sequence.params, logprobs=0, prompt_logprobs=None, lora=None)
            own = Sequence(sequence.tokens, sequence.limit, params, namespace=sequence.namespace)
            own.seed = sequence.seed
            own.slot, own.prompt_length = sequence.slot, sequence.prompt_length
            agreement = self._agreements[not params.temperature]
            shadow = self._shadows[sequence] = _Shadow(own, agreement)
        if shadow.picks:
            shadow.settle()
            self.cache.commit(shadow.own.hashes, shadow.own.computed)
        return shadow

    def _can_follow(self, sequence: Sequence, shadow: _Shadow) -> bool:
        own = shadow.own
        end = len(own.tokens) + most_guesses(sequence)
        if (
            not len(own.tokens) < end <= self.context
            or next(free_guesses(sequence), (0, 0.0))[1] >= _LIKELY
            or max([0, *own.tokens[shadow.checked :], *own.params.logit_bias]) >= self.vocabulary
        ):
            return False
        shadow.checked = len(own.tokens)
        if own.opened_in is None:
            own.computed = self.cache.adopt(own.hashes, own.reusable)
        return self._grow(own, 1)

    def _grow(self, own: Sequence, guesses: int) -> bool:
        if self.cache.bytes_needed(own.hashes, len(own.tokens), 0, guesses) > self.cache.available:
            return False
        self.cache.grow(own.hashes, len(own.tokens), guesses)
        return True

    def _reading(self, shadow: _Shadow) -> float:
        """What reading the tokens that it lacks costs, for each step that is to gain from it."""
        own = shadow.own
        if own.pending <= MAX_DRAFT:
            return 0.0
        seconds = self.cost.predict(self.cost.empty.plus(own.computed, own.pending, 1))
        return seconds / min(own.limit - len(own.tokens), _HORIZON)

    def _catch_up(self, shadows: list[_Shadow], budget: int, seconds: float) -> None:
        """Runs what each lacks, as far as a step has room. Those that get to the end guess once."""
        furthest = max(shadow.own.computed for shadow in shadows)
        rows = bisect_right(
            range(1, budget + 1),
            seconds,
            key=lambda rows: self.cost.predict(self.cost.empty.plus(furthest, rows, 1)),
        )
        runs = {}
        for shadow in sorted(shadows, key=lambda shadow: shadow.own.pending):
            own = shadow.own
            if tokens := own.tokens[own.computed : own.computed + rows]:
                runs[shadow] = own.computed, tokens
                own.computed += len(tokens)
                rows -= len(tokens)
        self._run(runs)
        for shadow in runs:
            if not shadow.picks:
                own = shadow.own
                own.computed = min(own.computed, own.reusable)
                self.cache.commit(own.hashes, own.computed)

    def _run(self, runs: dict[_Shadow, tuple[int, list[int]]]) -> None:
        """One pass of the draft, over some tokens of each shadow from a position on.

        The last known token counts as a guess, since it is run again if the model makes no step.
        """
        if not runs:
            return
        plan, guessing = Plan(self.cost.empty), []
        for shadow, (start, tokens) in runs.items():
            own = shadow.own
            sampled = int((end := start + len(tokens)) >= len(own.tokens))
            self.cache.publish(own.hashes, start, min(end, own.reusable), end)
            plan.chunks.append(Chunk(own, own.slot, start, tokens, 0, sampled, False))
            plan.shape = plan.shape.plus(start, len(tokens), sampled)
            guessing += [shadow] * sampled
        outcome = self.backend.execute(flatten(plan, self.cache, spare_slot=0))
        self.cost.observe(plan.shape, outcome.seconds)
        for shadow, pick in zip(guessing, outcome.picks, strict=True):
            if 0 <= pick[0] < self.vocabulary:
                shadow.picks.append(pick)


def _lengths(shadows: dict[Sequence, _Shadow]) -> list[int]:
    return [len(sequence.tokens) for sequence in shadows]


def _one_more_each(step: Shape, shadows: dict[Sequence, _Shadow]) -> Shape:
    for length in _lengths(shadows):
        step = step.plus(length, 1, 1, sequences=0)
    return step
