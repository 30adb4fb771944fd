"""How much fits into a step: the prefill budget, and the target for the gap between tokens."""

import math
from bisect import bisect_right

from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape

THROUGHPUT_BUDGET = 256  # by default: on a few cores, larger steps only make newcomers wait

_AIM = 0.93  # of the target, which leaves room for the prediction's error
_LEAST_AIM = 0.33  # a pause in a short step looks like a tenfold slowdown, and would stop prefill
_STALL = 1.5  # targets: this late, the machine has paused, and no smaller step would help
_HALF_LIFE = 10.0  # seconds of steps, for the memory of a slow spell
_DECODE_SHARE = 0.9  # of a step that decodes may fill before admission stops
_FLOOR = 1.3  # a step may always take this many lone decodes, or batching would stop altogether


class Pacer:
    def __init__(
        self,
        cost: CostModel,
        budget: int | None,
        max_gap_ms: float | None,
        whole_prompts: bool = False,
    ) -> None:
        self.cost = cost
        self.budget = budget or THROUGHPUT_BUDGET
        self.max_gap = (max_gap_ms or 0.0) / 1000
        self.turn = math.inf  # the seconds that other models leave for the coming step
        self._whole_prompts = whole_prompts  # for a model that cannot take one in chunks
        self._recent = self._worst = cost.slowdown  # slowdowns, each over about one gap's time

    def observe(self, shape: Shape, seconds: float) -> None:
        """A short step that runs a little late does not endanger the target."""
        self.cost.observe(shape, seconds)
        if self.max_gap and seconds < self.cost.predict(shape) + _STALL * self.max_gap:
            slowdown = seconds / self.cost.costs.predict(shape)
            self._recent += (slowdown - self._recent) * min(seconds / self.max_gap, 1)
            excess = (self._worst - self.cost.slowdown) * 0.5 ** (seconds / _HALF_LIFE)
            self._worst = max(self.cost.slowdown + excess, self._recent)

    @property
    def attainable(self) -> bool:
        return not self.max_gap or self.cost.costs.predict(self.cost.lone_decode) <= self.max_gap

    @property
    def allowance(self) -> float:
        """The seconds that a step may be predicted to take while someone is streaming."""
        if not self.max_gap:
            return math.inf
        aim = self.cost.slowdown / self._worst  # a slow spell may return
        return self._within(min(max(aim, _LEAST_AIM), _AIM))

    def _within(self, aim: float) -> float:
        floor = _FLOOR * self.cost.predict(self.cost.lone_decode)
        return max(min(aim * self.max_gap, self.turn), floor)

    def can_carry(self, decodes: Shape) -> bool:
        """Whether so many could decode together within the target, at the present speed.

        If the memory of a slow spell counted, one late step would stop admission for seconds.
        """
        if not self.max_gap or decodes.sequences == 1:
            return True
        return self.cost.predict(decodes) <= _DECODE_SHARE * self._within(_AIM)

    def room_for(self, sequence: Sequence, step: Shape, taken: int, streams: bool) -> int:
        """How many of a sequence's pending tokens can join a step with `taken` rows of prompts."""
        most = min(sequence.pending, self.budget - taken)
        if self._whole_prompts:
            return sequence.pending if most == sequence.pending or not step.rows else 0
        if not self.max_gap or not streams:
            return most

        def seconds(rows: int) -> float:
            outputs = max(sequence.computed + rows - sequence.reusable, 0)
            return self.cost.predict(step.plus(sequence.computed, rows, min(outputs, rows)))

        allowance = self.allowance
        if seconds(most) <= allowance:
            return most
        rows = bisect_right(range(1, most), allowance, key=seconds)
        return rows if taken else max(rows, 1)  # prefill always advances

    def time_with_tower(self, step: Shape, taken: int, streams: bool) -> float | None:
        """How long a step may take if a tower gets the rest of it. None if nothing is left.

        The rest is the time of the rows that `room_for` could still add.
        """
        until = self.cost.predict(step.plus(0, self.budget - taken, 0))
        if self.max_gap and streams:
            until = min(until, self.allowance)
        if taken and (taken >= self.budget or until <= self.cost.predict(step)):
            return None
        return until


def streaming_gap(cost: CostModel) -> float:
    """A server's target in seconds when none is given: quicker than reading, yet cheap to hold."""
    return max(0.1, 5 * cost.predict(cost.lone_decode))
