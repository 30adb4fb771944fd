"""The whole idea in one method: plan, execute, commit. Real runs and simulations share it."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from chairlift.backends.base import Backend
from chairlift.grammar.masker import Masker
from chairlift.scheduling.plan import Plan, Progress
from chairlift.scheduling.scheduler import Scheduler
from chairlift.speculation.speculator import Speculator

clock = time.perf_counter  # of real runs


class Step(NamedTuple):
    """A finished step, for whoever watches."""

    start: float
    end: float
    plan: Plan
    progress: list[Progress]
    waiting: int
    kv_usage: float
    vectors: Iterable[Any] = ()  # for each item of `progress`, from a model that gives those


class Stepper:
    def __init__(self, scheduler: Scheduler, backend: Backend, clock: Callable[[], float]) -> None:
        self.scheduler = scheduler
        self.masker = Masker(scheduler)
        self.speculator = Speculator(scheduler, self.masker)
        self.backend = backend
        self.clock = clock
        self.observers: list[Callable[[Step], None]] = []
        self.waited = 0.0  # for other models, since the previous step
        self._previous_end: float | None = None

    def step(self, seconds: float = math.inf, more: Callable[[], float] = float) -> Step:
        scheduler, now = self.scheduler, self.clock()
        # The time between two busy steps is part of a stream's gap, so it counts as the step's.
        if not (scheduler.running and (start := self._previous_end)):
            start, self.waited = now, 0.0

        scheduler.admit(now)
        self.masker.prepare()
        proposal = self.speculator.propose(self.clock)
        plan, batch = scheduler.plan(proposal.drafts)
        while not (outcome := self.backend.advance(batch, seconds)):
            seconds = more()
        end = self._previous_end = self.clock()
        outcome.seconds = end - start - outcome.move_seconds - proposal.seconds - self.waited
        self.waited = 0.0
        kv_usage = scheduler.kv_usage
        progress = scheduler.commit(plan, outcome)

        step = Step(start, end, plan, progress, len(scheduler.waiting), kv_usage, outcome.vectors)
        for observer in self.observers:
            observer(step)
        return step
