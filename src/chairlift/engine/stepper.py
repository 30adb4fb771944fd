"""The whole idea: plan, execute, commit. Real runs and simulations share it."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from chairlift.backends.base import Backend
from chairlift.grammar.masker import Masker
from chairlift.scheduling.batch import Batch, Outcome
from chairlift.scheduling.plan import Plan, Progress, WorkKind
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape
from chairlift.speculation.drafter import Drafter
from chairlift.speculation.speculator import Speculator

clock = time.perf_counter  # of real runs

_TIMED = 8192  # steps: minutes of work, and under a second to fit costs to


class Step(NamedTuple):
    """A finished step. Nothing in it changes afterwards, but for the sequences themselves."""

    start: float
    end: float
    plan: Plan
    progress: list[Progress]
    running: dict[Sequence, int | None]  # afterwards, with their slots
    waiting: int
    kv_usage: float
    seconds: float  # that its rows took, without swaps, drafting, a tower or other models
    vectors: Iterable[Any] = ()  # for each item of `progress`, from a model that gives those


@dataclass(slots=True)
class _Planned:
    start: float
    plan: Plan
    batch: Batch
    seconds: float  # that it has taken so far, less those of a draft model


class Stepper:
    def __init__(
        self,
        scheduler: Scheduler,
        backend: Backend,
        clock: Callable[[], float],
        drafter: Drafter | None = None,
    ) -> None:
        self.scheduler, self.backend, self.clock = scheduler, backend, clock
        self.masker = Masker(scheduler)
        self.speculator = Speculator(scheduler, self.masker, drafter)
        self.observers: list[Callable[[Step], None]] = []
        self.unfinished: _Planned | None = None  # meanwhile, the scheduler must be left alone
        self._stopped_at: float | None = None
        self._slot_steps = 0

    def step(self) -> Step:
        step = self.step_until(math.inf)
        assert step
        return step

    def step_until(self, deadline: float) -> Step | None:
        """None if the step has stopped at the deadline. The next call goes on with it."""
        since = self.clock()
        if self.scheduler.running and self._stopped_at:
            since = self._stopped_at  # the time between two steps is part of a stream's gap too

        planned = self.unfinished or self._plan(since)
        outcome = self.backend.advance(planned.batch, deadline - self.clock())
        self._stopped_at = now = self.clock()
        planned.seconds += now - since
        if outcome is None:
            self.unfinished = planned
            return None
        self.unfinished = None
        return self._commit(planned, outcome, now)

    def restart_timer(self) -> None:
        """The time since it last ran was another model's, and must not be learnt as its cost."""
        self._stopped_at = None

    @property
    def slot_utilization(self) -> float:
        scheduler = self.scheduler
        return self._slot_steps / (scheduler.counters.steps * scheduler.options.slots or 1)

    def _plan(self, start: float) -> _Planned:
        self.scheduler.admit(self.clock())
        self.masker.prepare()
        proposal = self.speculator.propose(self.clock)
        plan, batch = self.scheduler.plan(proposal.drafts)
        return _Planned(start, plan, batch, seconds=-proposal.seconds)  # drafting does not count

    def _commit(self, planned: _Planned, outcome: Outcome, end: float) -> Step:
        scheduler, plan = self.scheduler, planned.plan
        outcome.seconds = planned.seconds - outcome.move_seconds
        if outcome.encoded:
            outcome.seconds -= outcome.encoded.seconds
        kv_usage = scheduler.kv_usage
        progress = scheduler.commit(plan, outcome)
        self._slot_steps += len([chunk for chunk in plan.chunks if chunk.slot is not None])
        running = {sequence: sequence.slot for sequence in scheduler.running}
        waiting = len(scheduler.waiting)
        step = Step(
            planned.start,
            end,
            plan,
            progress,
            running,
            waiting,
            kv_usage,
            outcome.seconds,
            outcome.vectors,
        )
        for observer in self.observers:
            observer(step)
        return step


def time_steps(stepper: Stepper) -> deque[tuple[Shape, float]]:
    """From now on, holds the shapes and the seconds of its latest steps."""
    steps = deque[tuple[Shape, float]](maxlen=_TIMED)

    def note(step: Step) -> None:
        if step.plan.chunks:
            steps.append((step.plan.shape, step.seconds))

    stepper.observers.append(note)
    return steps


def work_in(plan: Plan) -> Iterator[tuple[Sequence, int | None, WorkKind, int, int]]:
    """Each sequence's part: its slot, the kind of work, its first position and its tokens."""
    for sequence, slot in plan.preempted.items():
        yield sequence, slot, "preemption", 0, 0
    for chunk in plan.chunks:
        kind: WorkKind = "prefill"
        if chunk.decode:
            kind = "speculation" if len(chunk.tokens) > 1 else "decode"
        yield chunk.sequence, chunk.slot, kind, chunk.start, len(chunk.tokens)
    encoded = plan.encodes_for
    if encoded and not any(chunk.sequence is encoded for chunk in plan.chunks):
        yield encoded, encoded.slot, "prefill", 0, 0  # the tower's work comes before any token
