"""The sizes that a file states under its architecture's name."""

import math
from typing import Any

from chairlift.checkpoint.gguf import GgufHeader
from chairlift.checkpoint.tensor import Tensor
from chairlift.errors import ModelError
from chairlift.models.gguf.metadata import Keys

Settings = dict[str, Any]  # a part of config.json


class Hyperparameters(Keys):
    """An architecture's keys, with what only its tensors show. An `outline` has no values yet."""

    def __init__(self, header: GgufHeader, architecture: str, outline: bool) -> None:
        super().__init__(header.metadata, architecture)
        self.architecture = architecture
        self.tensors, self._outline = header.tensors, outline
        self.encodes = self.architecture == "bert"
        self.blocks = self.get("block_count", int)
        self.depth = self.blocks - self.get("nextn_predict_layers", int, 0)
        if not 0 < self.depth <= self.blocks <= 1024:
            raise self.refusal("block_count", "from 1 to 1,024")
        self.width = self.get("embedding_length", int)
        self.heads = self.size("attention.head_count")
        self.head_size = self.get("attention.key_length", int, self.width // max(self.heads, 1))

    def each_layer(self, key: str, default: int | None = None) -> list[int]:
        if self.is_array(key):
            return self.array(key, int, self.blocks)[: self.depth]
        return [self.get(key, int, default)] * self.depth

    def size(self, key: str, default: int | None = None) -> int:
        """Of the layers that have this part. One that differs is found out by its tensors."""
        return next(filter(None, self.each_layer(key, default)), 0)

    def has(self, part: str) -> bool:
        return any(name.endswith(f".{part}") for name in self.tensors)

    def layers_without(self, part: str) -> list[int]:
        return [layer for layer in range(self.depth) if f"blk.{layer}.{part}" not in self.tensors]

    def tensor(self, name: str, rank: int) -> Tensor:
        if (found := self.tensors.get(name)) is None or len(found.shape) != rank:
            raise ModelError(f"there is no tensor {name} of rank {rank}")
        return found

    def divisors(self, name: str, count: int) -> list[float]:
        if len(tensor := self.tensor(name, 1)) != count or count > 512:
            raise ModelError(
                f"{name} has {len(tensor):,} values, for {count:,} pairs of dimensions"
            )
        values = [1.0] * count if self._outline else tensor.read().tolist()
        if not all(value > 1e-6 for value in values):
            raise ModelError(f"{name} has a value that is not positive")
        return [math.inf if value > 1e29 else value for value in values]  # which never turn
