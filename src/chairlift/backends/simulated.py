"""A backend with no model: a step only takes time, on a clock of its own."""

from collections.abc import Callable

from chairlift.backends.base import Backend
from chairlift.scheduling.batch import Batch, Outcome, SampledToken
from chairlift.scheduling.shape import Shape

_PICK: SampledToken = (0, 0.0, [])


class SimulatedBackend(Backend):
    def __init__(self, step_seconds: Callable[[Shape], float], move_seconds: float = 0.0) -> None:
        self.now = 0.0
        self._step_seconds = step_seconds
        self._move_seconds = move_seconds

    def clock(self) -> float:
        return self.now

    def advance(self, batch: Batch, seconds: float) -> Outcome:
        moving = self._move_seconds * sum(len(m.parts) for m in batch.swap_out + batch.swap_in)
        computing = self._step_seconds(batch.shape)
        self.now += moving + computing
        return Outcome([_PICK] * batch.shape.outputs, computing, moving)
