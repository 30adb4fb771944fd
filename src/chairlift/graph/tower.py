"""A vision tower: the op list that turns a tile's patches into features for the model's rows.

A *patch* is a small square of pixels, and a row of the tower. The patches of one token are
neighbours, so that a `Merge` joins a run of rows.
"""

from collections.abc import Callable

from chairlift.cache.layout import Group, Layout
from chairlift.graph.graph import Graph, Place
from chairlift.graph.ops import Attention, Merge, Op, Patches, Vector
from chairlift.graph.work import count_work

_MOST_PATCHES = 2**24
_LEAST_BLOCK = 64  # bytes, for a tower with no attention


class Tower(Graph):
    """Its `body` has a row for each patch, and its `tail` one for each token."""

    def __init__(self, features: Op) -> None:
        super().__init__(Vector(features), _MOST_PATCHES)
        (self.patches,) = self.each(Patches)
        self.side = max((op.side for op in self.each(Merge)), default=1)  # of a token, in patches
        self._body, self._tail = count_work(self.body), count_work(self.tail)

    @property
    def cell(self) -> int:
        """The side of a token, in pixels."""
        return self.side * self.patches.size

    def body_length(self, ops: list[Op]) -> int:
        return next(i for i, op in enumerate(ops) if isinstance(op, Merge | Vector))

    def lay_out(
        self, block_bytes: Callable[[Op], int], once: bool = False
    ) -> tuple[Layout, dict[Op, Place]]:
        """A layer's keys and values are stored while those of the one before are still read."""
        layers = self.each(Attention)
        size = max(map(block_bytes, layers), default=_LEAST_BLOCK)
        places: dict[Op, Place] = {op: Place(0, i % 2 * size) for i, op in enumerate(layers)}
        return Layout((Group(2 * size),)), places

    def work(self, tokens: int) -> int:
        """The multiply-adds of a tile."""
        patches = tokens * self.side**2
        return patches * (self._body.dense + patches * self._body.pair) + tokens * self._tail.dense
