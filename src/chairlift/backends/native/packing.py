"""Turns a checkpoint's tensors into the kernels' matrices, a slab at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

import chairlift._native as native
from chairlift.backends.native.coding import packed_rows
from chairlift.backends.native.fusion import Call
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.checkpoint.tensor import Tensor
from chairlift.errors import ModelError
from chairlift.graph.ops import Embed, Experts, Logits, Lookup, Precision

PANEL = 16
LAYOUT = 1  # counts the changes to what is packed, or in which order

_HALF_STRIP = native.STRIP // 2


@dataclass(frozen=True)
class Stack:
    """Tensors that make one matrix. Each group is an expert, or the whole, and starts a strip.

    A gated group alternates 32 gates with their 32 values, so that one task can combine them.
    """

    groups: tuple[tuple[Tensor, ...], ...]
    precision: str  # or the quantised type that its tensors have, and keep
    gated: bool = False
    biases: tuple[tuple[Tensor, ...], ...] = ()  # like the groups

    @property
    def group_outputs(self) -> int:
        outputs = max(sum(map(len, group)) for group in self.groups)
        return outputs + -outputs % native.STRIP if self.gated or len(self.groups) > 1 else outputs

    @property
    def bytes(self) -> int:
        try:
            return native.Matrix.bytes(*self._form())
        except ValueError as error:
            raise ModelError(f"{self.groups[0][0].name} is too large: {error}") from None

    def pack(self, device: Any, arena: Any) -> Any:
        matrix = native.Matrix(device, arena, *self._form())
        if arena.packed:
            return matrix

        def fill(tensors: Sequence[Tensor], first: int) -> None:
            if kind := BLOCK_TYPES.get(self.precision):
                blocks = np.concatenate([tensor.raw() for tensor in tensors])
                source, rows = "packed", packed_rows(kind, blocks)
            elif len(tensors) > 1 or tensors[0].block_type:
                source, rows = "F32", np.concatenate([tensor.read() for tensor in tensors])
            else:
                source, rows = tensors[0].dtype, np.ascontiguousarray(tensors[0].raw())
            if self.precision in ("int8", "int4"):
                _check_finite(rows, *tensors)
            matrix.fill(native.Source[source], rows.view(np.uint8), first, self.gated)

        for index, tensors in enumerate(self.groups):
            origin = index * self.group_outputs
            starts = [0, _HALF_STRIP] if self.gated else [0, *accumulate(map(len, tensors[:-1]))]
            if any(start % PANEL for start in starts):  # two parts share a panel
                fill(tensors, origin)
                continue
            for start, tensor in zip(starts, tensors, strict=True):
                for first, slab in tensor.slabs():
                    fill([slab], origin + start + first * (2 if self.gated else 1))
        return matrix

    def arranged(self, parts: list[NDArray[Any]]) -> NDArray[Any]:
        """Something for each output of a group's tensors, in the matrix's order and padded."""

        def padded(rows: NDArray[Any], unit: int) -> NDArray[Any]:
            return np.concatenate(
                [rows, np.zeros((-len(rows) % unit, *rows.shape[1:]), rows.dtype)]
            )

        if self.gated:
            runs = [padded(p, _HALF_STRIP).reshape(-1, _HALF_STRIP, *p.shape[1:]) for p in parts]
            parts = list(np.concatenate(runs, 1))
        return padded(np.concatenate(parts), native.STRIP)

    def bias(self) -> list[float]:
        groups = (self.arranged([*map(read_finite, group)]) for group in self.biases)
        return [value for group in groups for value in group[: self.group_outputs].tolist()]

    def _form(self) -> tuple[Any, ...]:
        shape = len(self.groups) * self.group_outputs, self.groups[0][0].shape[1]
        if kind := BLOCK_TYPES.get(self.precision):
            return native.Format.coded, *shape, native.Coding(*kind.coding)
        return native.Format[self.precision], *shape


def stacks_of(call: Call, precision: str) -> list[Stack]:
    def stack(groups: Iterable[Iterable[Tensor]], floor: Precision, *more: Any) -> Stack:
        tensors = tuple(map(tuple, groups))
        own = {precision_of(tensor, precision, floor) for group in tensors for tensor in group}
        if len(own) > 1:
            raise ModelError(f"one layer's experts mix {' and '.join(sorted(own))}")
        return Stack(tensors, own.pop(), *more)

    match call.core:
        case Embed(table) | Logits(_, table):  # their errors reach the logits undiluted
            return [stack([[table]], "int8")]
        case Lookup(table) if table.block_type:  # the kernels cannot read it as it is stored
            return [Stack(((table,),), table.dtype)]
        case Experts(gate=gate, up=up, down=down, down_precision=floor, biases=biases):
            return [
                stack(zip(gate, up, strict=True), "int4", True, tuple(b[:2] for b in biases)),
                stack(zip(down), floor, False, tuple(b[2:] for b in biases)),
            ]
    if not call.parts:
        return []
    offsets = tuple(part.bias for part in call.parts if part.bias)
    gated, floor = call.activation != "none", call.parts[0].min_precision
    return [stack([[p.weight for p in call.parts]], floor, gated, (offsets,) * bool(offsets))]


def precision_of(tensor: Tensor, wanted: str, floor: Precision) -> str:
    """Nothing is quantised twice. Beside quantised tensors, the others are kept as they are too."""
    if "float32" in (wanted, floor):
        return "float32"
    if tensor.block_type:
        return tensor.dtype
    if wanted in BLOCK_TYPES:
        return exact_precision(tensor.dtype)
    return floor if wanted == "int4" else wanted


def read_finite(tensor: Tensor) -> NDArray[np.float32]:
    _check_finite(values := tensor.read(), tensor)
    return values


def _check_finite(values: NDArray[Any], *tensors: Tensor) -> None:
    """Rounding to integers, here or in a later op, would hide a value that is not."""
    if values.dtype == np.uint16:  # bf16 comes as its bits
        finite = values.view(np.int16).max() < 0x7F80 and values.max() < 0xFF80
    else:
        finite = np.isfinite(values).all()
    if not finite:
        names = " or ".join(dict.fromkeys(tensor.name for tensor in tensors))
        raise ModelError(f"{names} has a value that is not a finite number")


def exact_precision(dtype: str) -> str:
    return {"BF16": "bf16", "F16": "float32", "F32": "float32"}.get(dtype, dtype)
