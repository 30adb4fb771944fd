"""Packs what adapters add to one product: a matrix down to a few values, and weights back up."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

import chairlift._native as native
from chairlift.backends.base import FLOATING
from chairlift.backends.fusion import Call
from chairlift.backends.native.packing import PANEL, Stack
from chairlift.checkpoint.tensor import Tensor, to_bf16
from chairlift.graph.adapter import Adapter


class Adapted:
    """Beside integer weights, the way down is int8 and the way up is bf16."""

    def __init__(self, call: Call, adapters: Sequence[Adapter], precision: str) -> None:
        self._parts, self._adapters = call.parts, adapters
        self._bf16 = precision != "float32"
        self._downs: dict[int, tuple[Tensor, ...]] = {}  # of the adapters that change this product
        for index, adapter in enumerate(adapters):
            if terms := [adapter.terms[part] for part in call.parts if part in adapter.terms]:
                self._downs[index] = tuple(dict.fromkeys(term.down for term in terms))
        down = precision if precision in FLOATING else "int8"
        self._stack = Stack(tuple(self._downs.values()), down)

    @property
    def bytes(self) -> int:
        if not self._downs:
            return 0
        terms = (a.terms[part] for a in self._adapters for part in self._parts if part in a.terms)
        ups = sum(len(term.rows) * len(term.down) for term in terms)
        return self._stack.bytes + ups * (2 if self._bf16 else 4)

    def pack(self, product: Stack, device: Any, arena: Any) -> Any:
        if not self._downs:
            return None
        rank = max(sum(map(len, downs)) for downs in self._downs.values())
        rank += rank % 2
        places = {adapter: place for place, adapter in enumerate(self._downs)}
        return native.Adapters(
            [places.get(index, -1) for index in range(len(self._adapters))],
            self._stack.pack(device, arena),
            rank,
            [self._up(index, rank, product) for index in self._downs],
        )

    def _up(self, index: int, rank: int, product: Stack) -> Any:
        """Each panel of outputs takes only the run of values that its own part has."""
        downs, blocks = self._downs[index], []
        starts = dict(zip(downs, accumulate(map(len, downs), initial=0), strict=False))
        for part in self._parts:
            blocks.append(block := np.zeros((part.width, rank), "<f4"))
            if term := self._adapters[index].terms.get(part):
                block[:, starts[term.down] :][:, : len(term.down)] = term.read_up()
        panels = product.arranged(blocks).reshape(-1, PANEL, rank)
        used = np.abs(panels).max(1) > 0
        firsts, ends = used.argmax(1), rank - used[:, ::-1].argmax(1)
        count = int(np.where(used.any(1), ends - firsts, 1).max())
        count += count % 2
        firsts = np.minimum(firsts, rank - count)
        values = np.take_along_axis(panels, firsts[:, None, None] + np.arange(count), 2)
        words = (to_bf16(values) if self._bf16 else values).view("<u4")
        lines = words.reshape(-1, native.STRIP, words.shape[-1]).swapaxes(1, 2)
        return native.Up(
            np.ascontiguousarray(lines).view(np.uint8).ravel(), firsts.tolist(), self._bf16
        )
