"""How much fits into a step: the prefill budget, and the target for the gap between tokens."""

import math
from bisect import bisect_right

from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape

THROUGHPUT_BUDGET = 256  # larger steps are no faster on a CPU, and newcomers wait longer

_AIM = 0.93  # of the target, which leaves room for the prediction's error
_STALL = 0.35  # of the target: this late, the machine has paused, and no smaller step would help
_DECODE_SHARE = 0.9  # of a step that decodes may fill before admission stops
_FLOOR = 1.3  # a step may always take this many lone decodes, or batching would stop altogether


class Pacer:
    def __init__(self, cost: CostModel, budget: int | None, max_gap_ms: float | None) -> None:
        self.cost = cost
        self.budget = budget or THROUGHPUT_BUDGET
        self.max_gap = (max_gap_ms or 0.0) / 1000
        self._overrun = 0.0  # roughly the worst in a hundred steps, as a share of the target

    def observe(self, shape: Shape, seconds: float) -> None:
        """A short step that runs a little late does not endanger the target."""
        if self.max_gap:
            predicted = self.cost.predict(shape)
            if (late := (seconds - predicted) / max(predicted, self.max_gap)) < _STALL:
                self._overrun = max(self._overrun - 0.001, (self._overrun + late) / 2, 0.0)
        self.cost.observe(shape, seconds)

    @property
    def attainable(self) -> bool:
        return not self.max_gap or self.cost.costs.predict(self.cost.lone_decode) <= self.max_gap

    @property
    def allowance(self) -> float:
        """The seconds that a step may be predicted to take while someone is streaming."""
        if not self.max_gap:
            return math.inf
        aim = min(_AIM, 1 / (1 + self._overrun))  # lower on a machine whose speed jumps
        return max(aim * self.max_gap, _FLOOR * self.cost.predict(self.cost.lone_decode))

    def can_carry(self, decodes: Shape) -> bool:
        """Whether so many could decode together within the target."""
        if not self.max_gap or decodes.sequences == 1:
            return True
        return self.cost.predict(decodes) <= _DECODE_SHARE * self.allowance

    def prefill_rows(self, step: Shape, decodes: int, sequence: Sequence) -> int:
        """How many of a sequence's pending tokens can join a step that has these decodes."""
        most = min(sequence.pending, self.budget - (step.rows - decodes))
        if not decodes or not self.max_gap:
            return most

        def seconds(rows: int) -> float:
            outputs = max(sequence.computed + rows - sequence.reusable, 0)
            return self.cost.predict(step.plus(sequence.computed, rows, min(outputs, rows)))

        rows = bisect_right(range(1, most + 1), self.allowance, key=seconds)
        return max(rows, 1 if step.rows == decodes else 0)  # prefill always advances


def streaming_gap(cost: CostModel) -> float:
    """A server's target in seconds when none is given: quicker than reading, yet cheap to hold."""
    return max(0.1, 5 * cost.predict(cost.lone_decode))
