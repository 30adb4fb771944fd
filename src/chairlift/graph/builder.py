"""Makes the ops that have weights, from the tensors under a name in the checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from chairlift.checkpoint.inventory import Inventory
from chairlift.checkpoint.tensor import Tensor
from chairlift.checkpoint.views import alternating, constant
from chairlift.graph.ops import Linear, Norm, Op, Origin, Precision, WithFeatures


@dataclass(frozen=True)
class Builder:
    inventory: Inventory
    prefix: str
    epsilon: float  # of every norm
    gain_offset: float = 0.0  # added to every norm's weights
    layer: int = 0
    feature_parts: int = 0  # that the model's tower gives each of a picture's tokens

    def __getitem__(self, name: str) -> "Builder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.inventory

    def layers(self, count: int, name: str = "layers") -> list["Builder"]:
        return [replace(self[f"{name}.{index}"], layer=index) for index in range(count)]

    def tensor(self, name: str, *shape: int) -> Tensor:
        return replace(self.inventory.take(self.prefix + name, *shape), name=self.prefix + name)

    def codes(self, name: str, *shape: int) -> Tensor:
        return self.inventory.take(self.prefix + name, *shape, dtypes=("U8",))

    def pass_over(self, *names: str) -> None:
        """Parts that a checkpoint may have, and the model does not use."""
        self.inventory.pass_over(*(self[name].prefix for name in names))

    def with_features(self, x: Op, part: int = 0) -> Op:
        return WithFeatures(x, part) if part < self.feature_parts else x

    def norm(self, name: str, x: Op, size: int | None = None) -> Op:
        gain = self.tensor(f"{name}.weight", size or x.width)
        return Norm(x, len(gain), gain, self.epsilon, self.gain_offset)

    def layer_norm(self, name: str, x: Op, bias: bool = True) -> Op:
        old = f"{name}.gamma" in self
        gain = self.tensor(f"{name}.gamma" if old else f"{name}.weight", x.width)
        offsets = constant(np.zeros(x.width, np.float32))
        if bias:
            offsets = self.tensor(f"{name}.beta" if old else f"{name}.bias", x.width)
        return Norm(x, x.width, gain, self.epsilon, bias=offsets)

    def linear(
        self, name: str, x: Op, outputs: int, bias: bool = False, min_precision: Precision = "int4"
    ) -> Op:
        (op,) = self._parts(name, x, [range(outputs)], lambda whole: [whole], bias)
        return replace(op, min_precision=min_precision)

    def linears(self, name: str, x: Op, *outputs: int, bias: bool = False) -> Sequence[Op]:
        """Several projections that are stored as one tensor, one after another."""
        rows = [range(*ends) for ends in pairwise(accumulate(outputs, initial=0))]
        return self._parts(name, x, rows, lambda whole: whole.split(*outputs), bias)

    def alternating(self, name: str, x: Op, outputs: int, run: int, bias: bool) -> list[Linear]:
        """Two projections that are stored as one tensor, in which they take turns."""
        rows = [[i for i in range(2 * outputs) if i // run % 2 == which] for which in (0, 1)]
        return self._parts(name, x, rows, lambda whole: alternating(whole, run), bias)

    def _parts(
        self,
        name: str,
        x: Op,
        rows: Sequence[Sequence[int]],
        cut: Callable[[Tensor], Sequence[Tensor]],
        bias: bool,
    ) -> list[Linear]:
        outputs = sum(map(len, rows))
        weights = cut(self.tensor(f"{name}.weight", outputs, x.width))
        biases = cut(self.tensor(f"{name}.bias", outputs)) if bias else [None] * len(rows)
        module = (self.prefix + name).removeprefix(self.inventory.decoder_prefix)
        return [
            Linear(x, weight, offsets, origin=Origin(module, outputs, own))
            for weight, offsets, own in zip(weights, biases, rows, strict=True)
        ]
