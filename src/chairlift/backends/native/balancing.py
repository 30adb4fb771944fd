"""Balancing: each input is multiplied by a gain, and its weights are divided by it.

That changes no product, but the rounding error of a group is its activations' size times its
weights'. Their product is least when the gain's fourth power is the weights' mean square over the
input's. Sums are made by the kernels, whose order is the same on every machine.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import chairlift._native as native
from chairlift.backends.native.packing import Stack, check_finite
from chairlift.checkpoint.tensor import Tensor

Rows = NDArray[np.float32]
Squares = NDArray[np.float64]  # summed over rows

_PRIOR_ROWS = 16  # of typical inputs, for those that the sample happens to leave quiet
_TINY = 1e-24


def squares_of(device: Any, rows: Rows) -> Squares:
    return native.column_squares(
        device, native.Source.F32, np.ascontiguousarray(rows).view(np.uint8)
    )


def gains_for(device: Any, stack: Stack, inputs: Sequence[Rows]) -> Rows:
    """`inputs` has what was given, for each row of gains. An expert may get nothing."""
    seen = [squares_of(device, rows) for rows in inputs]
    typical = _typical(sum(seen) / sum(map(len, inputs)))
    whole = [tensor for group in stack.groups for tensor in group]
    gains = []
    for squares, tensors in zip(
        seen, stack.groups if stack.gain_rows > 1 else [whole], strict=True
    ):
        weights = _weight_squares(device, tensors)
        weights += _typical(weights) / 1e4
        gain = np.sqrt(np.sqrt(weights / (squares + _PRIOR_ROWS * typical)))
        gains.append(_within_one(gain, weights))
    return np.array(gains)


def even_gains(device: Any, stack: Stack) -> Rows:
    """For a table, which has no inputs."""
    weights = _weight_squares(device, stack.groups[0]) + _TINY
    return _within_one(np.ones_like(weights), weights)[None]


def _within_one(gain: Any, weights: Any) -> Rows:
    """A narrow group's scale has a short range, so no balanced weight may pass 1."""
    return np.clip(gain * (np.sqrt(weights) / gain).max(), 1e-30, 1e30).astype(np.float32)


def _typical(squares: Any) -> float:
    """A few inputs can hold nearly all the energy, so this is the square of the mean root."""
    root = math.fsum(np.sqrt(squares).tolist()) / len(squares)
    return max(root * root, _TINY)


def _weight_squares(device: Any, tensors: Iterable[Tensor]) -> Any:
    total = 0.0
    for slab in (slab for tensor in tensors for _, slab in tensor.slabs()):
        rows = np.ascontiguousarray(slab.raw()).view(np.uint8)
        squares = native.column_squares(device, native.Source[slab.dtype], rows)
        check_finite(squares, slab)  # every integer matrix comes here before it is packed
        total += squares
    return total
