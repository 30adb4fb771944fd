"""Tensors in safetensors files, mapped a few rows at a time so that loading needs little memory.

The format is a JSON header and raw bytes. The safetensors package would copy every slice, and
needs ml_dtypes for bf16, whose import alone can take longer than packing a small model.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.errors import ModelError
from chairlift.models.folder import weight_files

SLAB_VALUES = 1 << 22
MAX_HEADER = 100 * 2**20
STORED_AS: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}


@dataclass(frozen=True)
class Tensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the file

    def __len__(self) -> int:
        return self.shape[0]

    def part(self, first: int, count: int) -> "Tensor":
        row_bytes = math.prod(self.shape[1:]) * STORED_AS[self.dtype].itemsize
        return replace(self, offset=self.offset + first * row_bytes, shape=(count, *self.shape[1:]))

    def raw(self) -> NDArray[Any]:
        """As it is stored. Its pages are let go with the array."""
        return np.memmap(self.path, STORED_AS[self.dtype], "r", self.offset, self.shape)

    def read(self) -> NDArray[np.float32]:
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


def list_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in (folder / name for name in weight_files(folder)):
        try:
            tensors.update(_contents(path))
        except FileNotFoundError:
            raise ModelError(f"{folder} has no {path.name}: weights must be safetensors") from None
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"{path} is truncated or damaged ({error}): fetch it again") from None
    return tensors


def _contents(path: Path) -> Iterator[tuple[str, Tensor]]:
    with path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if not 0 < length <= min(size - 8, MAX_HEADER):
            raise ValueError("it has no whole header")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        begin, end = (8 + length + int(offset) for offset in entry["data_offsets"])
        tensor = Tensor(path, str(entry["dtype"]), tuple(map(int, entry["shape"])), begin)
        if not 8 + length <= begin <= end <= size:
            raise ValueError(f"{name} goes past its end")
        stored = STORED_AS.get(tensor.dtype)
        if stored is not None and end - begin != math.prod(tensor.shape) * stored.itemsize:
            raise ValueError(f"{name} has the wrong size for its shape")
        yield name, tensor
