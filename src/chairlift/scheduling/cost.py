"""Predicts a step's time from its shape, and learns from every step."""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveFloat

from chairlift.scheduling.shape import Shape, Structure


class Costs(NamedTuple):
    """Seconds for each unit of work. `predict` is the whole cost model, and profiles store it."""

    weights: PositiveFloat  # reading the weights that all rows share, once
    row: PositiveFloat  # multiplying one row by them
    head: PositiveFloat  # reading those that only rows with logits need, once
    output: PositiveFloat  # multiplying one row by them, and sampling
    pair: PositiveFloat  # one query attending to one position
    context: PositiveFloat  # reading one position's KV
    sequence: PositiveFloat  # bookkeeping for one sequence
    experts: NonNegativeFloat = 0.0  # reading all the experts once
    routed: NonNegativeFloat = 0.0  # multiplying one row by its own
    state: NonNegativeFloat = 0.0  # reading and writing one recurrent state

    def predict(self, shape: Shape) -> float:
        return (
            _overlapped(self.weights, self.row * shape.rows)
            + _overlapped(self.head, self.output * shape.outputs)
            + self.pair * shape.pairs
            + self.context * shape.context
            + self.sequence * shape.sequences
            + _overlapped(self.experts * shape.touched, self.routed * shape.rows)
            + self.state * shape.states
        )

    def parts(self, shape: Shape) -> list[float]:
        """How much of the prediction each cost accounts for."""
        return [
            *_split(self.weights, self.row * shape.rows),
            *_split(self.head, self.output * shape.outputs),
            self.pair * shape.pairs,
            self.context * shape.context,
            self.sequence * shape.sequences,
            *_split(self.experts * shape.touched, self.routed * shape.rows),
            self.state * shape.states,
        ]

    def scaled(self, logarithms: NDArray[np.float64]) -> "Costs":
        return Costs(*(np.exp(logarithms) * self).tolist())


def _overlapped(reading: float, computing: float) -> float:
    """Reading and computing go on together: the longer one decides, with a rounded corner."""
    return math.cbrt(reading**3 + computing**3) if computing else 0.0


def _split(reading: float, computing: float) -> tuple[float, float]:
    whole = _overlapped(reading, computing)
    return (reading**3 / whole**2, computing**3 / whole**2) if whole else (0.0, 0.0)


# Variances of logarithms, so 0.05**2 stands for about 5%.
_NOISE = 0.04**2  # of one step's time
_DRIFT = 0.002**2  # of each cost, in one step
_SPEED_DRIFT = 0.025**2  # of the whole machine's speed, in one step
_RECOVERY = 0.98  # the part of a slowdown that is expected to last into the next step
_OUTLIER = 2.5  # standard deviations beyond which a surprise counts no more
_SPREAD_RATE = 0.2
_RUN, _EXPECTED = 4, 0.15  # like steps in one update, and the surprise that ends such a run
_INTERVAL = 0.01  # seconds: of shorter steps that go as predicted, one in so long is learned from
# The same kernels do both, so their guesses err alike. Left free, reading and computing can swap.
_ALIKE = [("weights", "experts"), ("row", "routed")]


class CostModel:
    """A Kalman filter over the logarithms of the costs, and of a slowdown common to them all.

    A surprise is divided among the costs by their shares of the step and how little is known.
    The slowdown moves quickly, so a busy neighbour is followed without unlearning the costs.
    """

    def __init__(self, costs: Costs, structure: Structure, prior_std: float = 0.7) -> None:
        self.costs = self._prior = costs
        self.empty = Shape(structure)  # the step from which all others are built
        self.slowdown = 1.0
        self.move = 1e-3  # seconds to write or read one block of the scratch file
        self.tower = 1e-11  # seconds for a multiply-add of a vision tower
        self.errors: deque[float] = deque(maxlen=1024)  # log(actual / predicted)
        self._state = np.zeros(len(costs) + 1)  # relative to the prior, so that a cost of 0 stays 0
        self._covariance = np.diag([prior_std**2] * len(costs) + [_SPEED_DRIFT])
        for pair in _ALIKE:
            a, b = map(Costs._fields.index, pair)
            self._covariance[a, b] = self._covariance[b, a] = 0.95 * prior_std**2
        self._process_noise = np.diag([_DRIFT] * len(costs) + [_SPEED_DRIFT])
        self._decay = np.array([1.0] * len(costs) + [_RECOVERY])
        self._covariance_decay = np.outer(self._decay, self._decay)
        self._kind, self._run = (0, 0), list[float]()
        self._unheeded = 0.0  # seconds of steps since the latest that was learned from

    def predict(self, shape: Shape) -> float:
        return self.slowdown * self.costs.predict(shape)

    def recompute(self, start: int, end: int) -> float:
        """The seconds that these positions add to steps which would run anyway."""
        work, costs = self.empty.plus(start, end - start, 0), self.costs
        return (costs.row + costs.routed) * work.rows + costs.pair * work.pairs

    def price(self, start: int, rows: int, outputs: int) -> float:
        """The seconds of one chunk's own work, without reading the weights that all chunks use."""
        pairs, earlier = self.empty.structure.attended(start, rows)
        costs = self.costs
        return (
            (costs.row + costs.routed) * rows
            + costs.output * outputs
            + costs.pair * pairs
            + costs.context * (earlier + rows)
            + costs.sequence
            + costs.state
        )

    def rows_in(self, seconds: float) -> int:
        """How many rows of a prompt take so long."""
        return round(seconds / (self.costs.row + self.costs.routed))

    @property
    def lone_decode(self) -> Shape:
        return self.empty.plus(0, 1, 1)

    @property
    def error(self) -> float:
        """The median relative error of recent predictions."""
        recent = list(self.errors)
        return math.expm1(median(map(abs, recent))) if recent else 0.0

    def observe(self, shape: Shape, seconds: float) -> None:
        """A run of like steps that go as predicted counts as one, since an update is slow."""
        surprise = math.log(max(seconds, 1e-9) / self.predict(shape))
        self.errors.append(surprise)
        self._unheeded += seconds
        if self._unheeded < _INTERVAL and abs(surprise) <= _EXPECTED:
            return
        self._unheeded = 0.0
        if (shape.rows, shape.outputs) != self._kind or abs(surprise) > _EXPECTED:
            self._kind, self._run = (shape.rows, shape.outputs), []
            self._update(shape, surprise, 1)
            return
        self._run.append(surprise)
        if len(self._run) == _RUN:
            self._update(shape, sum(self._run) / _RUN, _RUN)
            self._run = []

    def _update(self, shape: Shape, surprise: float, steps: int) -> None:
        parts = self.costs.parts(shape)
        shares = np.array([*parts, sum(parts)]) / sum(parts)
        cross_covariance = self._covariance @ shares
        variance = float(shares @ cross_covariance) + _NOISE / steps
        bound = _OUTLIER * math.sqrt(variance)
        self._state += cross_covariance * (min(max(surprise, -bound), bound) / variance)
        self._state *= self._decay
        self._covariance -= cross_covariance[:, None] * (cross_covariance / variance)
        self._covariance *= self._covariance_decay
        self._covariance += steps * self._process_noise
        self.costs, self.slowdown = self._prior.scaled(self._state[:-1]), math.exp(self._state[-1])

    def observe_routing(self, rows: int, touched: float) -> None:
        """Real rows favour the same experts, by as much as the model and the traffic make them."""
        structure = self.empty.structure
        spread = structure.spread + _SPREAD_RATE * (touched - structure.touched(rows))
        self.empty = Shape(structure._replace(spread=min(max(spread, 0.1), 1.0)))

    def observe_tower(self, rate: float) -> None:
        self.tower *= math.sqrt(rate / self.tower)

    def observe_moves(self, blocks: int, seconds: float) -> None:
        self.move += (seconds / blocks - self.move) * blocks / (blocks + 16)


class KnownCosts(CostModel):
    """Costs that are given, as in a simulation: there is nothing to learn."""

    def observe(self, shape: Shape, seconds: float) -> None:
        pass
