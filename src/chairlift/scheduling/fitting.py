"""Costs from a whole run's steps, on a machine whose speed drifts meanwhile."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from chairlift.scheduling.cost import Costs
from chairlift.scheduling.shape import Shape

_NOISE = 0.04  # of one step's time
_SPELL = 1.5  # seconds, for which the machine's speed is taken to hold
_STALL = 3.0  # a step that takes so many times its prediction says nothing of the machine's speed
_MISFIT = 0.09  # what the costs miss on other traffic, even at a steady speed


class Fit(NamedTuple):
    costs: Costs
    spread: float  # the drift that nine tenths of the run stayed within, widened by _MISFIT


def fit(guess: Costs, steps: Collection[tuple[Shape, float]]) -> Fit:
    """Gauss-Newton on the logarithms of the costs, and of a slowdown for each spell of the run.

    Large errors count by their size and not its square, since a stall says nothing of the costs.
    The result is at the run's mean speed, because that is what decides throughput.
    """
    seconds = np.array([taken for _, taken in steps])
    _, spells = np.unique(
        np.cumsum(seconds) // max(_SPELL, seconds.sum() / 100), return_inverse=True
    )
    during = np.eye(spells[-1] + 1)[spells]
    # Keeps a cost that the run says little of near the guess, and a slowdown near none.
    pull = np.diag([0.1] * len(guess) + [0.3] * during.shape[1])
    state = np.zeros(len(pull))
    for _ in range(40):
        costs, drift = guess.scaled(state[: len(guess)]), during @ state[len(guess) :]
        parts = np.array([costs.parts(shape) for shape, _ in steps])
        total = parts.sum(1)
        errors = np.log(seconds / total) - drift
        length = np.sqrt(total / total.mean())  # long steps are most of a run's time
        weights = np.sqrt(length / np.maximum(abs(errors) / _NOISE, 1))
        matrix = np.vstack([np.hstack([parts / total[:, None], during]) * weights[:, None], pull])
        wanted = np.concatenate([weights * errors, -pull @ state])
        change = np.linalg.lstsq(matrix, wanted, rcond=None)[0]
        if abs(change).max() < 1e-3:
            break
        state = state + np.clip(change, -1, 1)
    counted = errors < math.log(_STALL)
    mean = math.log(seconds[counted].sum() / total[counted].sum())
    deviation = math.sqrt(np.average((drift - drift.mean()) ** 2, weights=seconds))
    spread = math.expm1(math.hypot(_MISFIT, 1.64 * deviation))
    return Fit(costs.scaled(np.full(len(costs), mean)), spread)
