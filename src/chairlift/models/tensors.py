"""Tensors in safetensors files, read a few rows at a time so that loading needs little memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from chairlift.errors import ModelError
from chairlift.models.folder import weight_files

SLAB_VALUES = 1 << 22


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0  # rows to skip, for one part of a fused tensor

    def __len__(self) -> int:
        return self.shape[0]

    def part(self, first: int, count: int) -> "Tensor":
        return replace(self, offset=self.offset + first, shape=(count, *self.shape[1:]))

    def rows(self, first: int, last: int) -> NDArray[Any]:
        """In the file's own type. It is opened anew, so that pages read earlier are let go."""
        with _open(self.path) as file:
            return file.get_slice(self.name)[
                self.offset + first : self.offset + min(last, len(self))
            ]

    def read(self) -> NDArray[np.float32]:
        return self.rows(0, len(self)).astype(np.float32)

    def slabs(self) -> Iterator[tuple[int, int]]:
        """Ranges of rows of a convenient size, each starting at a multiple of 64."""
        step = max(SLAB_VALUES // self.shape[1] // 64, 1) * 64
        return ((first, min(first + step, len(self))) for first in range(0, len(self), step))

    def same_as(self, other: "Tensor") -> bool:
        return all(self.rows(*s).tobytes() == other.rows(*s).tobytes() for s in self.slabs())


def list_tensors(folder: Path) -> dict[str, Tensor]:
    tensors = {}
    for path in (folder / name for name in weight_files(folder)):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118  (not a mapping)
                view = file.get_slice(name)
                tensors[name] = Tensor(path, name, view.get_dtype(), tuple(view.get_shape()))
    return tensors


def _open(path: Path) -> Any:
    if not path.exists():
        raise ModelError(f"{path.parent} has no {path.name}: weights must be in safetensors format")
    try:
        return safe_open(path, "numpy")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}): fetch it again") from None
