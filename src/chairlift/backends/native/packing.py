"""Turns a checkpoint's tensors into the kernels' matrices, a slab at a time."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

import chairlift._native as native
from chairlift.models.tensors import Tensor
from chairlift.models.weights import Projection, Weights

_HALF_STRIP = native.STRIP // 2
_PANEL = 16


@dataclass(frozen=True)
class Stack:
    """Projections of one input, to be multiplied as one matrix.

    Gated stacks alternate 32 gates with their 32 values, so that one task can combine them.
    """

    parts: tuple[Projection, ...]
    precision: str
    gated: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        unit = _HALF_STRIP if self.gated else 1
        outputs = sum(-(-len(part.weight) // unit) * unit for part in self.parts)
        return outputs, self.parts[0].weight.shape[1]

    @property
    def bytes(self) -> int:
        return native.Matrix.bytes(native.Format[self.precision], *self.shape)

    @property
    def bias(self) -> list[float]:
        biases = [part.bias for part in self.parts if part.bias is not None]
        join = _interleave if self.gated else np.concatenate
        return join(biases).tolist() if biases else []

    def pack(self, device: Any, arena: Any) -> Any:
        matrix = native.Matrix(device, arena, native.Format[self.precision], *self.shape)

        def fill(dtype: str, rows: NDArray[Any], first: int) -> None:
            matrix.fill(native.Source[dtype], rows.view(np.uint8), first, self.gated)

        tensors = [part.weight for part in self.parts]
        starts = [0, _HALF_STRIP] if self.gated else [0, *accumulate(map(len, tensors[:-1]))]
        if any(start % _PANEL for start in starts):  # two parts share a panel
            fill("F32", np.concatenate([tensor.read() for tensor in tensors]), 0)
            return matrix
        for start, tensor in zip(starts, tensors, strict=True):
            for first, slab in tensor.slabs():
                fill(slab.dtype, slab.raw(), start + first * (2 if self.gated else 1))
        return matrix


def table_stack(table: Tensor, precision: str) -> Stack:
    """Errors in the embedding and the head reach the logits undiluted, so neither is int4."""
    return Stack((Projection(table, None),), _at_least_int8(precision))


def layer_stacks(weights: Weights, index: int, precision: str) -> tuple[Stack, ...]:
    """The outer layers' down projections are not int4: 4% more bytes take a third off the KL."""
    layer, depth = weights.layers[index], len(weights.layers)
    outer = min(index, depth - 1 - index) < depth // 8
    return (
        Stack((layer.query, layer.key, layer.value), precision),
        Stack((layer.attention_out,), precision),
        Stack((layer.gate, layer.up), precision, gated=True),
        Stack((layer.down,), _at_least_int8(precision) if outer else precision),
    )


def _at_least_int8(precision: str) -> str:
    return "int8" if precision == "int4" else precision


def _interleave(pair: list[NDArray[Any]]) -> NDArray[Any]:
    runs = [np.pad(part, (0, -len(part) % _HALF_STRIP)).reshape(-1, _HALF_STRIP) for part in pair]
    return np.stack(runs, axis=1).ravel()
