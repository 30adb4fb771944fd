"""A backend with no model: a step only takes time, on a clock of its own."""

from collections.abc import Callable

from chairlift.scheduling.batch import Batch, Outcome, Pick
from chairlift.scheduling.shape import Shape

_PICK: Pick = (0, 0.0, [])


class SimulatedBackend:
    def __init__(self, step_seconds: Callable[[Shape], float], move_seconds: float = 0.0) -> None:
        self.now = 0.0
        self._step_seconds = step_seconds
        self._move_seconds = move_seconds

    def clock(self) -> float:
        return self.now

    def execute(self, batch: Batch) -> Outcome:
        moving = self._move_seconds * sum(len(m.parts) for m in batch.swap_out + batch.swap_in)
        seconds = self._step_seconds(batch.shape)
        self.now += moving + seconds
        return Outcome([_PICK] * batch.shape.outputs, seconds, moving)
