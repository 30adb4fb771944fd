"""A tower on the NumPy interpreter, a whole tile at a time."""

import time

import numpy as np

from chairlift.backends.patches import Floats, PatchReader
from chairlift.backends.reference.cache import BatchingKvCache, KvCache
from chairlift.backends.reference.interpreter import Interpreter, PictureRows
from chairlift.graph.tower import Tower
from chairlift.pictures.tile import Tile


class ReferenceEncoder:
    def __init__(self, tower: Tower) -> None:
        self._tower, self._reader = tower, PatchReader(tower)
        self._interpreter = Interpreter(tower, tower.context)

    def advance(self, tile: Tile, seconds: float, rate: float) -> tuple[Floats, float]:
        began, patches = time.perf_counter(), tile.tokens * self._tower.side**2
        coordinates = self._reader.coordinates(tile, 0, patches)[None]
        rows = PictureRows(
            coordinates,
            np.full((1, patches), patches - 1),
            np.ones((1, patches), bool),
            self._reader.rows(tile, coordinates[0])[None],
        )
        caches = [BatchingKvCache(1) for _ in range(self._interpreter.layers)]
        for cache in caches:
            cache.add_request(KvCache(), 0)
        tokens, starts = np.zeros((1, patches), int), np.zeros(1, int)
        (features,) = self._interpreter.forward(tokens, starts, caches, pictures=rows)
        return features, (time.perf_counter() - began) / self._tower.work(tile.tokens)
