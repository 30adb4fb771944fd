"""What an engine is, and what it has done so far."""

from dataclasses import dataclass

from chairlift.engine.stepper import Step
from chairlift.scheduling.counters import Counters
from chairlift.scheduling.scheduler import Scheduler


@dataclass(kw_only=True)
class Stats(Counters):
    model: str
    weights: str
    isa: str
    threads: int
    slots: int
    kv_cache_tokens: int
    max_model_len: int
    running: int
    waiting: int
    kv_usage: float
    swapped_bytes: int
    slot_utilization: float
    longest_decode_gap: float
    cost_model_error: float


class StepMeter:
    """Watches steps for busy slots, and for the time between any stream's tokens."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._slot_steps = 0
        self.longest_gap = 0.0
        self.gaps: list[float] = []  # those that the latest step closed, one for each stream
        self._scheduler = scheduler

    @property
    def gap(self) -> float | None:
        return max(self.gaps, default=None)

    @property
    def slot_utilization(self) -> float:
        scheduler = self._scheduler
        return self._slot_steps / (scheduler.counters.steps * scheduler.options.slots or 1)

    def __call__(self, step: Step) -> None:
        self._slot_steps += sum(chunk.slot is not None for chunk in step.plan.chunks)
        gaps, now = [], step.end
        for sequence, _, sampled in step.progress:
            if sampled:
                if sequence.sampled_at is not None:
                    gaps.append(now - sequence.sampled_at)
                sequence.sampled_at = now
        self.gaps, self.longest_gap = gaps, max([self.longest_gap, *gaps])
