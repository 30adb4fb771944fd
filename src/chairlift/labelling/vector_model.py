"""A small classifier of unit vectors, fitted to those of the labels' names and of any examples.

Its score is the sum of two. A text's cosine to a label's *centre* is best with few examples, and a
kernel ridge regression with many. Both can leave an example out without being fitted again.
"""

import numpy as np
from numpy.typing import NDArray

from chairlift.labelling.calibration import Floats, softmax

_CENTRE_SCALE, _RIDGE_SCALE = 20.0, 12.0  # which make logits
_NAME_WEIGHT = 1.5  # in a centre, where an example has 1
_SAMPLE_WEIGHT = 0.3  # likewise, of a row that is surely the label's
_SAMPLE_TOTAL = 12.0  # for each label, so that a large sample cannot drown what is known
_CATCH_ALL_SHARE = 0.6  # of the usual cosine to the nearest label: any text has that to "other"
_SHARPNESS = 1.5  # of the kernel
_RIDGE = 0.1
_LANDMARKS = 2048  # examples that a text is compared with. The others only shape the weights
_AT_ONCE = 4096


def unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


class VectorModel:
    def __init__(
        self,
        names: Floats,
        examples: Floats,
        marks: NDArray[np.bool_],
        sample: Floats,
        catch_alls: NDArray[np.bool_],
        balanced: bool = True,
    ) -> None:
        """`marks` says which labels each example has. `sample` has rows with no label.

        `catch_alls` marks labels such as "other", which are for texts that are near no label.
        If `balanced`, a label gains nothing from having more examples than another.
        """
        weights = np.ones(len(examples))
        if balanced and len(examples):
            counts = marks.sum(0)
            weights = (counts[counts > 0].mean() / counts[marks.argmax(1)]).clip(max=10)
        self._landmarks = np.vstack([names, examples[:_LANDMARKS]])
        inverse = self._fit_ridge(len(names), examples, marks, weights)
        self._fit_centres(names, examples, marks, sample, catch_alls)

        # What the first examples would score if each were not among them.
        vectors, own = examples[:_LANDMARKS], marks[:_LANDMARKS]
        kernel = _kernel(vectors @ self._landmarks.T)
        leverage = (weights[:_LANDMARKS] * ((kernel @ inverse) * kernel).sum(1))[:, None]
        self.held_out_ridge = (
            _RIDGE_SCALE * (kernel @ self._ridge - leverage * own) / (1 - leverage)
        )
        products = vectors @ self._sums.T
        squares = np.square(self._sums).sum(1) - own * (2 * products - 1)
        self.held_out_cosines = (products - own) / np.sqrt(np.maximum(squares, 1e-12))
        self.held_out = self._by_centres(self.held_out_cosines) + self.held_out_ridge

    def scores(self, vectors: Floats) -> Floats:
        return self._by_centres(self.cosines(vectors)) + self.ridge(vectors)

    def cosines(self, vectors: Floats) -> Floats:
        return _products(vectors, self._centres)

    def ridge(self, vectors: Floats) -> Floats:
        return _RIDGE_SCALE * _products(_kernel(_products(vectors, self._landmarks)), self._ridge.T)

    def _by_centres(self, cosines: Floats) -> Floats:
        return _CENTRE_SCALE * np.maximum(cosines, self._floors)

    def _fit_ridge(
        self, labels: int, examples: Floats, marks: NDArray[np.bool_], weights: Floats
    ) -> Floats:
        """A name counts as one more example. Returns the inverse of the normal equations."""
        among = _kernel(self._landmarks @ self._landmarks.T)
        normal = _RIDGE * (among + 1e-3 * np.eye(len(among))) + among[:labels].T @ among[:labels]
        targets = among[:labels].T.copy()
        for first in range(0, len(examples), _AT_ONCE):
            some = slice(first, first + _AT_ONCE)
            kernel = _kernel(examples[some] @ self._landmarks.T)
            weighted = kernel.T * weights[some]
            normal += weighted @ kernel
            targets += weighted @ marks[some]
        inverse = np.linalg.inv(normal).astype(np.float64)
        self._ridge = inverse @ targets
        return inverse

    def _fit_centres(
        self,
        names: Floats,
        examples: Floats,
        marks: NDArray[np.bool_],
        sample: Floats,
        catch_alls: NDArray[np.bool_],
    ) -> None:
        """The sample's rows draw each centre towards those that seem to be the label's."""
        known = _NAME_WEIGHT * names + np.array([examples[column].sum(0) for column in marks.T])
        self._sums, ridge = known, self.ridge(sample)
        self._floors = np.full(len(names), -1.0)
        if len(sample):
            self._floors[catch_alls] = _CATCH_ALL_SHARE * np.median((sample @ unit(known).T).max(1))
        weight = min(_SAMPLE_WEIGHT, _SAMPLE_TOTAL * len(names) / max(len(sample), 1))
        for _ in range(5):
            chances = softmax(self._by_centres(sample @ unit(self._sums).T) + ridge)
            self._sums = known + weight * chances.T @ sample
        self._centres = unit(self._sums)


def _kernel(cosines: Floats) -> Floats:
    return np.exp(_SHARPNESS * (cosines - 1))


def _products(rows: Floats, others: Floats) -> Floats:
    """Unlike `@`, it wakes none of BLAS's threads, which would compete with the engine's."""
    return np.einsum("rd,od->ro", rows, others)
