"""Turns a checkpoint's tensors into the kernels' matrices, a slab at a time."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

import chairlift._native as native
from chairlift.backends.native.fusion import Call
from chairlift.checkpoint.tensor import Tensor
from chairlift.graph.ops import Embed, Experts, Logits, Precision

LAYOUT = 1  # counts the changes to what is packed, or in which order

_HALF_STRIP = native.STRIP // 2
_PANEL = 16


@dataclass(frozen=True)
class Stack:
    """Tensors that make one matrix. Each group is an expert, or the whole, and starts a strip.

    A gated group alternates 32 gates with their 32 values, so that one task can combine them.
    """

    groups: tuple[tuple[Tensor, ...], ...]
    precision: str
    gated: bool = False
    biases: tuple[tuple[Tensor, ...], ...] = ()  # like the groups

    @property
    def group_outputs(self) -> int:
        outputs = sum(map(len, self.groups[0]))
        return outputs + -outputs % native.STRIP if self.gated or len(self.groups) > 1 else outputs

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.groups) * self.group_outputs, self.groups[0][0].shape[1]

    @property
    def bytes(self) -> int:
        return native.Matrix.bytes(native.Format[self.precision], *self.shape)

    def pack(self, device: Any, arena: Any) -> Any:
        matrix = native.Matrix(device, arena, native.Format[self.precision], *self.shape)
        if arena.packed:
            return matrix

        def fill(dtype: str, rows: NDArray[Any], first: int) -> None:
            matrix.fill(
                native.Source[dtype], np.ascontiguousarray(rows).view(np.uint8), first, self.gated
            )

        for index, tensors in enumerate(self.groups):
            origin = index * self.group_outputs
            starts = [0, _HALF_STRIP] if self.gated else [0, *accumulate(map(len, tensors[:-1]))]
            if any(start % _PANEL for start in starts):  # two parts share a panel
                fill("F32", np.concatenate([tensor.read() for tensor in tensors]), origin)
                continue
            for start, tensor in zip(starts, tensors, strict=True):
                for first, slab in tensor.slabs():
                    fill(slab.dtype, slab.raw(), origin + start + first * (2 if self.gated else 1))
        return matrix

    def bias(self) -> list[float]:
        """In the order of the matrix's outputs."""
        values: list[float] = []
        for group in self.biases:
            parts = [tensor.read() for tensor in group]
            if self.gated:
                runs = [
                    np.pad(b, (0, -len(b) % _HALF_STRIP)).reshape(-1, _HALF_STRIP) for b in parts
                ]
                parts = [np.stack(runs, axis=1).ravel()]
            joined = np.concatenate(parts)
            values += np.pad(joined, (0, self.group_outputs - len(joined))).tolist()
        return values


def stacks_of(call: Call, precision: str) -> list[Stack]:
    def at_least(floor: Precision) -> str:
        return floor if precision == "int4" else precision

    match call.core:
        case Embed(table) | Logits(_, table):  # their errors reach the logits undiluted
            return [Stack(((table,),), at_least("int8"))]
        case Experts(gate=gate, up=up, down=down, down_precision=floor, biases=biases):
            return [
                Stack(
                    tuple(zip(gate, up, strict=True)), precision, True, tuple(b[:2] for b in biases)
                ),
                Stack(tuple(zip(down)), at_least(floor), False, tuple(b[2:] for b in biases)),
            ]
    if not call.parts:
        return []
    tensors, floor = tuple(part.weight for part in call.parts), call.parts[0].min_precision
    offsets = tuple(part.bias for part in call.parts if part.bias)
    return [
        Stack((tensors,), at_least(floor), call.activation != "none", (offsets,) * bool(offsets))
    ]
