"""Tensors that a checkpoint holds in another order or code. Their rows are made when asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.checkpoint.tensor import Tensor

MXFP4_BLOCK = 32  # values that share a scale

Rows = Callable[[int, int], NDArray[Any]]  # from the first of them, and their count


@dataclass(frozen=True)
class View(Tensor):
    """Its `offset` counts rows."""

    rows: Rows

    def part(self, first: int, count: int) -> "View":
        return replace(self, offset=self.offset + first, shape=(count, *self.shape[1:]))

    def __getitem__(self, index: int) -> Tensor:
        return _view(self, self.shape[1:], lambda at, n: self.part(index, 1).raw()[0, at : at + n])

    def raw(self) -> NDArray[Any]:
        return self.rows(self.offset, len(self))


def _view(like: Tensor, shape: tuple[int, ...], rows: Rows) -> View:
    return View(like.path, like.dtype, shape, 0, rows)


def transposed(matrix: Tensor) -> Tensor:
    return _view(matrix, matrix.shape[::-1], lambda at, count: matrix.raw().T[at : at + count])


def alternating(tensor: Tensor, run: int = 1) -> tuple[Tensor, Tensor]:
    """The two tensors whose rows take turns in this one, `run` at a time."""

    def half(which: int) -> Tensor:
        def rows(first: int, count: int) -> NDArray[Any]:
            turns, within = np.divmod(np.arange(first, first + count), run)
            return tensor.raw()[(2 * turns + which) * run + within]

        return _view(tensor, (len(tensor) // 2, *tensor.shape[1:]), rows)

    return half(0), half(1)


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Pairs of four-bit floats, times a power of two for each block. bf16 holds those exactly."""

    def rows(first: int, count: int) -> NDArray[Any]:
        exponents = scales.part(first, count).raw().astype(np.uint16)[..., None]
        pairs = _mxfp4_pairs().take(exponents << 8 | blocks.part(first, count).raw())
        return pairs.reshape(count, -1).view("<u2")

    return View(blocks.path, "BF16", (len(blocks), scales.shape[1] * MXFP4_BLOCK), 0, rows)


@cache
def _mxfp4_pairs() -> NDArray[Any]:
    """Two bf16 in a word, for each scale and byte. The low nibble comes first."""
    levels = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    with np.errstate(over="ignore"):
        values = np.outer(2.0 ** np.arange(-127, 129), levels).astype("<f4")
    halves = values.view("<u4") >> 16
    return (halves[:, None, :] | halves[:, :, None] << 16).ravel()
