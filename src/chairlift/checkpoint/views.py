"""Tensors that a checkpoint holds in another order or code. Their rows are made when asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.checkpoint.tensor import Tensor

MXFP4_BLOCK = 32  # values that share a scale
NO_FILE = Path()  # the path of a `constant`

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
    return View(like.path, like.dtype, shape, 0, rows, name=like.name)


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


def unpaired(tensor: Tensor, run: int) -> Tensor:
    """In each `run` of rows, first the even ones and then the odd ones."""

    def rows(first: int, count: int) -> NDArray[Any]:
        runs, within = np.divmod(np.arange(first, first + count), run)
        odd, pair = np.divmod(within, run // 2)
        return tensor.raw()[runs * run + 2 * pair + odd]

    return _view(tensor, tensor.shape, rows)


def reordered(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Each run of as many rows as `order` has, in that order."""

    def rows(first: int, count: int) -> NDArray[Any]:
        runs, within = np.divmod(np.arange(first, first + count), len(order))
        return tensor.raw()[runs * len(order) + np.take(order, within)]

    return _view(tensor, tensor.shape, rows)


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    """One size may be -1."""
    rest = math.prod(tensor.shape) // abs(math.prod(shape))
    shape = tuple(rest if size < 0 else size for size in shape)
    if not isinstance(tensor, View):
        return replace(tensor, shape=shape)
    return _view(tensor, shape, lambda at, count: tensor.raw().reshape(shape)[at : at + count])


def summed(tensor: Tensor, axis: int) -> Tensor:
    """Over one axis but the first, and then as a matrix."""

    def rows(first: int, count: int) -> NDArray[Any]:
        return tensor.part(first, count).read().sum(axis).reshape(count, -1)

    shape = len(tensor), math.prod(tensor.shape[1:]) // tensor.shape[axis]
    return View(tensor.path, "F32", shape, 0, rows, name=tensor.name)


def computed(tensor: Tensor, function: Callable[[NDArray[np.float32]], NDArray[Any]]) -> Tensor:
    """A function of each value of a small tensor."""
    return View(
        tensor.path, "F32", tensor.shape, 0, lambda at, n: function(tensor.read())[at : at + n]
    )


def selected(table: Tensor, indices: NDArray[np.intp]) -> Tensor:
    """These rows of a small table."""
    shape = (len(indices), *table.shape[1:])
    return _view(table, shape, lambda at, count: table.raw()[indices[at : at + count]])


def constant(values: NDArray[np.float32]) -> Tensor:
    """Values that follow from a config, and are in no file."""
    return View(NO_FILE, "F32", values.shape, 0, lambda at, count: values[at : at + count])


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """As GGUF has them: a scale, and then bytes with codes i and i + 16, not 2i and 2i + 1."""

    def rows(first: int, count: int) -> NDArray[Any]:
        low, high = np.split(blocks.part(first, count).raw(), 2, -1)
        joined = np.empty((count, scales.shape[1], 17), np.uint8)
        joined[..., 0] = scales.part(first, count).raw()
        joined[..., 1::2], joined[..., 2::2] = low & 15 | high << 4, low >> 4 | high & 240
        return joined

    return View(blocks.path, "MXFP4", (len(blocks), scales.shape[1] * MXFP4_BLOCK), 0, rows)
