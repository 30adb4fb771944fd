"""A tensor in a file, mapped a few rows at a time so that loading needs little memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.checkpoint.quantised import BlockType

SLAB_VALUES = 1 << 22
FLOATS = ("BF16", "F16", "F32")
STORED_AS: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "U8": np.dtype("u1"),
    "F8_E4M3": np.dtype("u1"),
}


@dataclass(frozen=True)
class Tensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the file
    name: str = field(default="a tensor", compare=False, kw_only=True)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def block_type(self) -> BlockType | None:
        return BLOCK_TYPES.get(self.dtype)

    def _stored(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        if kind := self.block_type:
            return STORED_AS["U8"], (*self.shape[:-1], self.shape[-1] // kind.values, kind.size)
        return STORED_AS[self.dtype], self.shape

    def part(self, first: int, count: int) -> "Tensor":
        item, shape = self._stored()
        row_bytes = math.prod(shape[1:]) * item.itemsize
        return replace(self, offset=self.offset + first * row_bytes, shape=(count, *self.shape[1:]))

    def __getitem__(self, index: int) -> "Tensor":
        return replace(self.part(index, 1), shape=self.shape[1:])

    def split(self, *counts: int) -> list["Tensor"]:
        return list(map(self.part, accumulate(counts, initial=0), counts))

    def raw(self) -> NDArray[Any]:
        """As it is stored, a quantised row as blocks of bytes. Its pages are let go with it."""
        item, shape = self._stored()
        # NumPy would resolve a Path, at more cost than mapping a small tensor.
        return np.memmap(str(self.path), item, "r", self.offset, shape)

    def read(self) -> NDArray[np.float32]:
        if kind := self.block_type:
            blocks = self.raw()
            return kind.dequantise(blocks.reshape(-1, *blocks.shape[-2:])).reshape(self.shape)
        if self.dtype != "BF16":
            return np.array(self.raw(), np.float32)
        widened = np.array(self.raw(), np.uint32)
        widened <<= 16
        return widened.view(np.float32)

    def slabs(self) -> Iterator[tuple[int, "Tensor"]]:
        """Parts of a convenient size, each with its first row, which is a multiple of 64."""
        step = max(SLAB_VALUES // self.shape[1] // 64, 1) * 64
        return ((at, self.part(at, min(step, len(self) - at))) for at in range(0, len(self), step))

    def same_as(self, other: "Tensor") -> bool:
        pairs = zip(self.slabs(), other.slabs(), strict=True)
        return all(np.array_equal(a.raw(), b.raw()) for (_, a), (_, b) in pairs)


def to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """To the nearest, and from halfway to the even one."""
    bits = values.view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16, order="C")
