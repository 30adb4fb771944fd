"""A backend with no model: a step only takes time, on a clock of its own."""

from collections.abc import Callable

from chairlift.scheduling.cost import Shape
from chairlift.scheduling.plan import Outcome, Pick, Plan

_PICK: Pick = (0, 0.0, [])


class SimulatedBackend:
    def __init__(self, step_seconds: Callable[[Shape], float], move_seconds: float = 0.0) -> None:
        self.now = 0.0
        self._step_seconds = step_seconds
        self._move_seconds = move_seconds

    def clock(self) -> float:
        return self.now

    def execute(self, plan: Plan) -> Outcome:
        moving = self._move_seconds * sum(len(m.blocks) for m in plan.swap_out + plan.swap_in)
        seconds = self._step_seconds(plan.shape)
        self.now += moving + seconds
        picks = [[_PICK] * (len(chunk.targets) + chunk.samples) for chunk in plan.chunks]
        return Outcome(picks, seconds, moving)
