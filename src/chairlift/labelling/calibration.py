"""From scores to probabilities: the weights of the models, and the shares of the labels.

Scores are logits, with a row for each text and a column for each label.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

ENOUGH_EXAMPLES = 16  # fewer say too little of how far a model can be trusted
LEAST_WEIGHT = 0.05  # a model that a fit gives less is of no use

_SPREAD = 0.5  # how far a weight or an offset is expected to be from its default
_BIAS = 0.4  # how far a model's bias usually moves the log of a label's share
_MOST_SHIFT = 3.0  # of a label's score, to meet its stated share. A sure answer has a wider lead


class Fit(NamedTuple):
    weights: Floats  # of each model's scores
    offsets: Floats  # of each label
    loss: float  # the mean of the examples' negative log-probabilities
    accuracy: float
    recall: float  # the labels' mean, which guessing the commonest cannot raise


def softmax(scores: Floats) -> Floats:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def sigmoid(scores: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -scores))


def fit(scores: Sequence[Floats], defaults: Sequence[float], truths: NDArray[np.intp]) -> Fit:
    """The weights and offsets that best predict examples which the models have not seen.

    It is a logistic regression that is drawn towards the defaults, solved by Newton's method. The
    examples' own shares are allowed for, so the offsets are those for equally common labels.
    """
    features = np.stack(scores, axis=-1)
    rows, labels, models = features.shape
    wanted = np.eye(labels)[truths]
    log_shares = np.log(wanted.sum(0) + 1)
    start = np.concatenate([defaults, np.zeros(labels)])

    def predicted(values: Floats) -> Floats:
        return softmax(features @ values[:models] + values[models:] + log_shares)

    def loss(values: Floats) -> float:
        return -np.log(predicted(values)[np.arange(rows), truths] + 1e-300).sum()

    def cost(values: Floats) -> float:
        return loss(values) + np.square((values - start) / _SPREAD).sum() / 2

    values = start
    for _ in range(30):
        chances = predicted(values)
        centred = features - np.einsum("rl,rlm->rm", chances, features)[:, None]
        errors, weighted = chances - wanted, centred * chances[..., None]
        gradient = np.concatenate([np.einsum("rl,rlm->m", errors, features), errors.sum(0)])
        hessian = np.block(
            [
                [np.einsum("rlm,rln->mn", weighted, centred), weighted.sum(0).T],
                [weighted.sum(0), np.diag(chances.sum(0)) - chances.T @ chances],
            ]
        )
        step = np.linalg.solve(
            hessian + np.eye(len(start)) / _SPREAD**2, gradient + (values - start) / _SPREAD**2
        )
        before = cost(values)
        while np.abs(step).max() > 1e-6 and cost(values - step) > before:
            step /= 2
        values = values - step
        if np.abs(step).max() <= 1e-6:
            break
    right = predicted(values).argmax(1) == truths
    recall = float(np.mean([right[truths == label].mean() for label in np.unique(truths)]))
    return Fit(
        values[:models], values[models:], float(loss(values)) / rows, float(right.mean()), recall
    )


def estimated_shares(scores: Floats, shares: Floats, steps: int) -> Floats:
    """Improves a guess of the labels' shares by steps of expectation maximisation.

    A model's bias looks like a skew in the rows, and each step takes in more of it. So the steps
    are few, and only as much of the change is kept as bias is unlikely to explain.
    """
    guess = logs = np.log(shares)
    for _ in range(steps):
        logs = np.log(softmax(scores + logs).sum(0) + 1)
    change = logs - guess
    return softmax(guess + change * (1 - _BIAS**2 / max(change.var(ddof=1), _BIAS**2)))


def matching_offsets(scores: Floats, shares: Floats) -> Floats:
    """Offsets that give the labels these shares of the rows. They undo a model's bias too."""
    shifts = np.zeros(len(shares))
    for _ in range(100):
        chances = softmax(scores + np.log(shares) + shifts)
        missing = len(scores) * shares - chances.sum(0) - shifts  # the last keeps them small
        shifts += missing / (2 * (chances * (1 - chances)).sum(0) + 2)
        shifts = shifts.clip(-_MOST_SHIFT, _MOST_SHIFT)
    return np.log(shares * len(shares)) + shifts
