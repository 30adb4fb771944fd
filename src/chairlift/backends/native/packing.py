"""Turns a checkpoint's tensors into the kernels' matrices, a slab at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

import chairlift._native as native
from chairlift.backends.fusion import Call
from chairlift.backends.native.coding import packed_rows
from chairlift.backends.native.precision import INTEGERS, precision_of
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.checkpoint.tensor import Tensor
from chairlift.errors import ModelError
from chairlift.graph.ops import Embed, Experts, Logits, Lookup, Precision

PANEL = 16
LAYOUT = 2  # counts the changes to what is packed, or in which order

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
    gain_rows: int = 0  # for balancing: none, one for the whole, or one for each group

    def __hash__(self) -> int:
        return hash(self.groups[0])  # a layer can have a thousand experts

    @cached_property
    def group_outputs(self) -> int:
        outputs = max(sum(map(len, group)) for group in self.groups)
        return outputs + -outputs % native.STRIP if self.gated or len(self.groups) > 1 else outputs

    @property
    def count(self) -> int:
        """Of its weights."""
        return sum(math.prod(tensor.shape) for group in self.groups for tensor in group)

    @property
    def bytes(self) -> int:
        try:
            return native.Matrix.bytes(*self._form())
        except ValueError as error:
            raise ModelError(f"{self.groups[0][0].name} is too large: {error}") from None

    def allocate(self, device: Any, arena: Any) -> Any:
        return native.Matrix(device, arena, *self._form())

    def pack(self, device: Any, arena: Any) -> Any:
        matrix = self.allocate(device, arena)
        if not arena.packed:
            self.fill(matrix)
        return matrix

    def fill(self, matrix: Any, feedback: Any = None) -> None:
        def fill(tensors: Sequence[Tensor], first: int) -> None:
            if kind := BLOCK_TYPES.get(self.precision):
                blocks = np.concatenate([tensor.raw() for tensor in tensors])
                source, rows = "packed", packed_rows(kind, blocks)
            elif len(tensors) > 1 or tensors[0].block_type:
                source, rows = "F32", np.concatenate([tensor.read() for tensor in tensors])
            else:
                source, rows = tensors[0].dtype, np.ascontiguousarray(tensors[0].raw())
            matrix.fill(native.Source[source], rows.view(np.uint8), first, self.gated, feedback)

        for index, tensors in enumerate(self.groups):
            origin = index * self.group_outputs
            starts = [0, _HALF_STRIP] if self.gated else [0, *accumulate(map(len, tensors[:-1]))]
            if any(start % PANEL for start in starts):  # two parts share a panel
                fill(tensors, origin)
                continue
            for start, tensor in zip(starts, tensors, strict=True):
                for first, slab in tensor.slabs():
                    fill([slab], origin + start + first * (2 if self.gated else 1))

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
        return native.Format[self.precision], *shape, native.Coding(), self.gain_rows


def stacks_of(call: Call, precision: str) -> list[Stack]:
    def stack(
        groups: Iterable[Iterable[Tensor]], floor: Precision, *more: Any, gain_rows: int = 1
    ) -> Stack:
        tensors = tuple(map(tuple, groups))
        found = {precision_of(tensor, precision, floor) for group in tensors for tensor in group}
        if len(found) > 1:
            raise ModelError(f"one layer's experts mix {' and '.join(sorted(found))}")
        made = Stack(tensors, found.pop(), *more)
        return replace(made, gain_rows=gain_rows) if made.precision in INTEGERS else made

    match call.core:
        case Embed(table) | Logits(_, table):  # their errors reach the logits undiluted
            return [stack([[table]], "int8" if precision == "int7" else "int6")]
        case Lookup(table) if table.block_type:  # the kernels cannot read it as it is stored
            return [Stack(((table,),), table.dtype)]
        case Experts(gate=gate, up=up, down=down, biases=biases):
            return [
                stack(zip(gate, up, strict=True), "int4", True, tuple(b[:2] for b in biases)),
                stack(zip(down), "int4", False, tuple(b[2:] for b in biases), gain_rows=len(down)),
            ]
    if not call.parts:
        return []
    offsets = tuple(part.bias for part in call.parts if part.bias)
    gated, floor = call.activation != "none", call.parts[0].min_precision
    return [stack([[p.weight for p in call.parts]], floor, gated, (offsets,) if offsets else ())]


def all_stacks(calls: Iterable[Call], precision: str) -> list[Stack]:
    """In order, and a tied table once."""
    return list(dict.fromkeys(stack for call in calls for stack in stacks_of(call, precision)))


def header_bytes(stacks: Sequence[Stack]) -> int:
    return len(stacks) + -len(stacks) % native.LINE


def with_final_precisions(
    arena: Any, stacks: Sequence[Stack], widened: Mapping[Stack, str]
) -> dict[Stack, Stack]:
    """Each stack at its final precision. An arena begins with a byte for each, which says it."""
    stored = arena.take(len(stacks))
    if not arena.packed:
        stored[:] = [int(widened[stack][-1]) if stack in widened else 0 for stack in stacks]
    return {
        stack: replace(stack, precision=f"int{bits}") if bits else stack
        for stack, bits in zip(stacks, stored, strict=True)
    }


def read_finite(tensor: Tensor) -> NDArray[np.float32]:
    check_finite(values := tensor.read(), tensor)
    return values


def check_finite(values: NDArray[Any], tensor: Tensor) -> None:
    """Rounding to integers, here or in a later op, would hide an infinity or a NaN."""
    if not np.isfinite(values).all():
        raise ModelError(f"{tensor.name} has a value that is not a finite number")
