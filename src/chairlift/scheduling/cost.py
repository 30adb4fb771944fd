"""Predicts a step's time from its shape, and learns from every step."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

import numpy as np

from chairlift.scheduling.sequence import Sequence


class Shape(NamedTuple):
    rows: int = 0
    outputs: int = 0  # rows that need logits
    pairs: int = 0  # of a query and a position that it attends to
    context: int = 0  # positions whose KV is read
    sequences: int = 0

    def plus(self, start: int, rows: int, outputs: int, sequences: int = 1) -> "Shape":
        """With `rows` more from position `start`, of a new sequence or of one already counted."""
        return Shape(
            self.rows + rows,
            self.outputs + outputs,
            self.pairs + rows * start + rows * (rows + 1) // 2,
            self.context + sequences * start + rows,
            self.sequences + sequences,
        )

    @classmethod
    def of_decodes(cls, sequences: Iterable[Sequence]) -> "Shape":
        lengths = [len(sequence.tokens) for sequence in sequences]
        return cls(len(lengths), len(lengths), sum(lengths), sum(lengths), len(lengths))


class Costs(NamedTuple):
    """Seconds for each unit of work."""

    weights: float  # reading the layers' weights once
    row: float  # multiplying one row by them
    head: float  # reading the output head once
    output: float  # multiplying one row by it, and sampling
    pair: float  # one query attending to one position
    context: float  # reading one position's KV
    sequence: float  # bookkeeping for one sequence

    def predict(self, shape: Shape) -> float:
        return (
            _overlapped(self.weights, self.row * shape.rows)
            + _overlapped(self.head, self.output * shape.outputs)
            + self.pair * shape.pairs
            + self.context * shape.context
            + self.sequence * shape.sequences
        )

    def parts(self, shape: Shape) -> list[float]:
        """How much of the prediction each cost accounts for."""
        return [
            *_split(self.weights, self.row * shape.rows),
            *_split(self.head, self.output * shape.outputs),
            self.pair * shape.pairs,
            self.context * shape.context,
            self.sequence * shape.sequences,
        ]


def _overlapped(reading: float, computing: float) -> float:
    """Reading and computing go on together: the longer one decides, with a rounded corner."""
    return math.cbrt(reading**3 + computing**3) if computing else 0.0


def _split(reading: float, computing: float) -> tuple[float, float]:
    whole = _overlapped(reading, computing)
    return (reading**3 / whole**2, computing**3 / whole**2) if whole else (0.0, 0.0)


# Variances of logarithms, so 0.05**2 stands for about 5%.
_NOISE = 0.04**2  # of one step's time
_DRIFT = 0.002**2  # of each cost, in one step
_SWAY = 0.025**2  # of the whole machine's speed, in one step
_RECOVERY = 0.98  # the part of a slowdown that is expected to last into the next step
_OUTLIER = 2.5  # standard deviations beyond which a surprise counts no more


class CostModel:
    """A Kalman filter over the logarithms of the costs, and of a slowdown common to them all.

    A surprise is blamed on each cost by its share of the step and by how little is known of it.
    The slowdown moves quickly, so a busy neighbour is followed without unlearning the costs.
    """

    def __init__(self, costs: Costs, doubt: float = 0.7) -> None:
        self.costs = costs
        self.slowdown = 1.0
        self.move = 1e-3  # seconds to write or read one block of the scratch file
        self.errors: deque[float] = deque(maxlen=1024)  # log(actual / predicted)
        self._state = np.log([*costs, 1.0])
        self._covariance = np.diag([doubt**2] * len(costs) + [_SWAY])
        self._wander = np.diag([_DRIFT] * len(costs) + [_SWAY])
        self._fade = np.array([1.0] * len(costs) + [_RECOVERY])

    def predict(self, shape: Shape) -> float:
        return self.slowdown * self.costs.predict(shape)

    @property
    def error(self) -> float:
        """The median relative error of recent predictions."""
        recent = list(self.errors)
        return math.expm1(median(map(abs, recent))) if recent else 0.0

    def observe(self, shape: Shape, seconds: float) -> None:
        parts = self.costs.parts(shape)
        surprise = math.log(max(seconds, 1e-9) / (self.slowdown * sum(parts)))
        self.errors.append(surprise)
        shares = np.array([*parts, sum(parts)]) / sum(parts)
        blame = self._covariance @ shares
        variance = float(shares @ blame) + _NOISE
        bound = _OUTLIER * math.sqrt(variance)
        self._state += blame * (min(max(surprise, -bound), bound) / variance)
        self._state *= self._fade
        self._covariance -= np.outer(blame, blame / variance)
        self._covariance *= np.outer(self._fade, self._fade)
        self._covariance += self._wander
        *costs, self.slowdown = np.exp(self._state).tolist()
        self.costs = Costs(*costs)

    def observe_moves(self, blocks: int, seconds: float) -> None:
        self.move += (seconds / blocks - self.move) * blocks / (blocks + 16)


def fit(guess: Costs, steps: list[tuple[Shape, float]]) -> Costs:
    """The costs of a run's typical steps, by Gauss-Newton on the logarithms.

    Large errors count by their size and not its square, since a stall says nothing of the costs.
    """
    seconds = np.array([taken for _, taken in steps])
    pull = 0.1 * np.eye(len(guess))  # keeps a cost that the run says little of near the guess
    start = state = np.log(guess)
    for _ in range(40):
        costs = Costs(*np.exp(state).tolist())
        parts = np.array([costs.parts(shape) for shape, _ in steps])
        total = parts.sum(1)
        errors = np.log(seconds / total)
        length = np.sqrt(total / total.mean())  # long steps are most of a run's time
        weights = np.sqrt(length / np.maximum(abs(errors) / _NOISE**0.5, 1))
        matrix = np.vstack([parts * (weights / total)[:, None], pull])
        wanted = np.concatenate([weights * errors, pull @ (start - state)])
        state = state + np.clip(np.linalg.lstsq(matrix, wanted, rcond=None)[0], -1, 1)
    return Costs(*np.exp(state).tolist())


class KnownCosts(CostModel):
    """Costs that are given, as in a simulation: there is nothing to learn."""

    def observe(self, shape: Shape, seconds: float) -> None:
        pass
