"""Quantised tensors, in the one form that the kernels know: small codes, with scales by group.

A value is `level(code) * scale + offset`. A group's scale is its own factor times that of its run
of 256 values, and so is its offset.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RUN = 256


class Coding(NamedTuple):
    bits: int  # of a code: 2, 3, 4, 5, 6 or 8
    levels: tuple[int, ...]  # by code, each within a signed byte. Past four bits they count up by 1
    group: int = 32  # or 16
    has_offsets: bool = False
    whole_factors: bool = False  # a group's factors are int8, or else float16


class Factors(NamedTuple):
    of_groups: NDArray[Any]  # rows, groups
    of_runs: NDArray[np.float32] | None = None  # rows, runs, of which the last may be short

    def product(self, group: int) -> NDArray[np.float32]:
        factors = self.of_groups.astype(np.float32)
        if self.of_runs is None:
            return factors
        return factors * self.of_runs.repeat(RUN // group, 1)[:, : factors.shape[1]]


class Decoded(NamedTuple):
    codes: NDArray[np.uint8]  # rows, values
    scales: Factors
    offsets: Factors | None = None


class BlockType(NamedTuple):
    """A stored type, whose rows are cut into blocks of `values` in `size` bytes."""

    values: int
    size: int
    coding: Coding
    decode: Callable[[NDArray[np.uint8]], Decoded]  # from rows, blocks, size

    def dequantise(self, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
        (codes, scales, offsets), group = self.decode(blocks), self.coding.group
        values = np.array(self.coding.levels, np.float32)[codes].reshape(len(codes), -1, group)
        values *= scales.product(group)[..., None]
        if offsets:
            values += offsets.product(group)[..., None]
        return values.reshape(len(codes), -1)
