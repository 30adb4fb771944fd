"""What an engine is, and what it has done so far."""

from dataclasses import dataclass

from chairlift.engine.stepper import Step
from chairlift.scheduling.scheduler import Counters, Scheduler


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
    """Watches steps for busy slots, and for the time between decodes while anyone is decoding."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._slot_steps = 0
        self.longest_gap = 0.0
        self.gap: float | None = None  # the one that the latest step closed, if any
        self._scheduler = scheduler
        self._last_decode: float | None = None

    @property
    def slot_utilization(self) -> float:
        scheduler = self._scheduler
        return self._slot_steps / (scheduler.counters.steps * scheduler.options.slots or 1)

    def __call__(self, step: Step) -> None:
        chunks = step.plan.chunks
        self._slot_steps += sum(chunk.slot is not None for chunk in chunks)
        self.gap = None
        if chunks and chunks[0].decode:
            if self._last_decode is not None:
                self.gap = step.end - self._last_decode
                self.longest_gap = max(self.longest_gap, self.gap)
            self._last_decode = step.end
        self.settle()

    def settle(self) -> None:
        """Time with nobody decoding is no gap."""
        if not any(sequence.decoding for sequence in self._scheduler.running):
            self._last_decode = None
