"""Makes the ops that have weights, from the tensors under a name in the checkpoint."""

from dataclasses import dataclass, replace

from chairlift.checkpoint.inventory import Inventory
from chairlift.checkpoint.tensor import Tensor
from chairlift.graph.ops import Linear, Norm, Op, Precision


@dataclass(frozen=True)
class Builder:
    inventory: Inventory
    prefix: str
    epsilon: float  # of every norm
    gain_offset: float = 0.0  # added to every norm's weights
    layer: int = 0

    def __getitem__(self, name: str) -> "Builder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.inventory

    def layers(self, count: int) -> list["Builder"]:
        return [replace(self[f"layers.{index}"], layer=index) for index in range(count)]

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.inventory.take(self.prefix + name, *shape)

    def codes(self, name: str, *shape: int) -> Tensor:
        return self.inventory.take(self.prefix + name, *shape, dtypes=("U8",))

    def pass_over(self, *names: str) -> None:
        """Parts that a checkpoint may have, and the model does not use."""
        self.inventory.pass_over(*(self[name].prefix for name in names))

    def norm(self, name: str, x: Op, size: int | None = None) -> Op:
        gain = self.tensor(f"{name}.weight", size or x.width)
        return Norm(x, len(gain), gain, self.epsilon, self.gain_offset)

    def linear(
        self, name: str, x: Op, outputs: int, bias: bool = False, min_precision: Precision = "int4"
    ) -> Op:
        weight = self.tensor(f"{name}.weight", outputs, x.width)
        offsets = self.tensor(f"{name}.bias", outputs) if bias else None
        return Linear(x, weight, offsets, min_precision)

    def linears(self, name: str, x: Op, *outputs: int, bias: bool = False) -> list[Op]:
        """Several projections that are stored as one tensor."""
        whole = self.tensor(f"{name}.weight", sum(outputs), x.width)
        offsets = self.tensor(f"{name}.bias", len(whole)).split(*outputs) if bias else None
        return [
            Linear(x, w, offsets[i] if offsets else None)
            for i, w in enumerate(whole.split(*outputs))
        ]
