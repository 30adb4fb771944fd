"""The rows that enter a tower, for any backend: each patch's pixels, and then its position's."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from chairlift.graph.ops import Op, Positions
from chairlift.graph.tower import Tower
from chairlift.pictures.tile import Tile

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]


def column_of(op: Op, tower: Tower) -> int:
    """Where a `Patches` or a `Positions` lies in those rows."""
    return tower.patches.width if isinstance(op, Positions) else 0


class PatchReader:
    def __init__(self, tower: Tower) -> None:
        self._patches, self._side = tower.patches, tower.side
        (self._positions,) = tower.each(Positions)

    def coordinates(self, tile: Tile, first: int, count: int) -> Ints:
        """Of a run of its patches: 0, the row and the column."""
        side = self._side
        token, within = np.divmod(np.arange(first, first + count, dtype=np.int32), side**2)
        y = token // tile.columns * side + within // side
        x = token % tile.columns * side + within % side
        return np.stack([np.zeros_like(y), y, x], 1)

    def rows(self, tile: Tile, coordinates: Ints) -> Floats:
        _, y, x = coordinates.T
        return np.concatenate([self._pixels(tile, y, x), self._learned(tile, y, x)], 1)

    def _pixels(self, tile: Tile, y: Ints, x: Ints) -> Floats:
        op, size = self._patches, self._patches.size
        patches = tile.pixels.reshape(-1, size, tile.columns * self._side, size, 3)[y, :, x]
        spread = np.tile
        if op.channels_first:
            patches, spread = patches.transpose(0, 3, 1, 2), np.repeat  # type: ignore[assignment]
        values = patches.reshape(len(y), -1).astype(np.float32)
        values /= 255
        values -= spread(np.array(op.mean, np.float32), size**2)
        values /= spread(np.array(op.deviation, np.float32), size**2)
        return values

    def _learned(self, tile: Tile, y: Ints, x: Ints) -> Floats:
        if len(tables := self._positions.tables) == 2:
            by_column, by_row = (
                table.part(0, min(int(index.max()) + 1, len(table)))
                .read()
                .take(index, 0, mode="clip")
                for table, index in zip(tables, (x, y), strict=True)
            )
            return by_column + by_row
        grid, rows, columns = self._grid, tile.rows * self._side, tile.columns * self._side
        if (rows, columns) == grid.shape[:2]:
            return grid[y, x]
        total = np.zeros((len(y), grid.shape[2]), np.float32)
        for near_y, weight_y in _neighbours(y, rows, len(grid)):
            for near_x, weight_x in _neighbours(x, columns, len(grid)):
                total += grid[near_y, near_x] * (weight_y * weight_x)[:, None]
        return total

    @cached_property
    def _grid(self) -> Floats:
        (table,) = self._positions.tables
        side = math.isqrt(len(table))
        return table.read().reshape(side, side, -1)


def _neighbours(index: Ints, length: int, side: int) -> list[tuple[Ints, Floats]]:
    """Linear interpolation in a table of this `side`, with the ends aligned."""
    exact = index.astype(np.float32) * np.float32(side - 1) / np.float32(max(length - 1, 1))
    below = exact.astype(np.int32)
    beyond = exact - np.floor(exact)
    return [(below, 1 - beyond), (np.minimum(below + 1, side - 1), beyond)]
