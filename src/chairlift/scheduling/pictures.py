"""A prompt's pictures: which tile the tower works on, and which rows have their features.

A tile is encoded when its sequence's prefill gets to it, so one that a prefix hit has passed never
is. The tower takes what the step's rows leave of the time for prefill.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache

from chairlift.pictures.tile import Tile
from chairlift.scheduling.batch import Batch, Encoded, Encoding, FeatureRows
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.plan import Chunk, Plan
from chairlift.scheduling.sequence import Sequence

KEPT_FEATURE_BYTES = 2**27


@dataclass(frozen=True, kw_only=True)
class Sight:
    """All that the scheduler knows of how a model sees."""

    work: Callable[[int], float]  # the tower's multiply-adds, for a tile of so many tokens
    two_way: bool  # a tile's tokens see each other, so no chunk may end among them
    gridded: bool  # RoPE turns them by their row and column, and later text follows the longer side
    stand_in: int  # the token at which tables are read for them


BLIND = Sight(work=lambda _: 0.0, two_way=False, gridded=False, stand_in=0)  # has no tower


class Pictures:
    def __init__(self, sight: Sight, pacer: Pacer, caching: bool) -> None:
        self._sight, self._pacer = sight, pacer
        self._held: dict[Sequence, dict[Tile, Any]] = defaultdict(dict)  # until it has passed them
        # For a prefix hit that ends within a tile, as most do, and for a picture in a new prompt.
        self._recent = LRUCache[bytes, Any](KEPT_FEATURE_BYTES * caching, lambda each: each.nbytes)
        self._begun: tuple[Sequence, Tile] | None = None

    def as_rows(self, sequence: Sequence, cached: int) -> int:
        """How many tokens of text would take as long as the tower's work for it."""
        work = sum(self._sight.work(tile.tokens) for tile in sequence.tiles if tile.end > cached)
        return self._pacer.cost.rows_in(work * self._pacer.cost.tower)

    def rows(self, sequence: Sequence, wanted: int, first: bool) -> int:
        """How many rows can run, of those that there is room for. A step's `first` prompt moves."""
        start, end = sequence.computed, sequence.computed + wanted
        for tile in _tiles_within(sequence, start, end):
            begins = max(tile.start, start)
            if self._features(sequence, tile) is None:
                return begins - start
            if self._sight.two_way and tile.end > end:
                return (tile.end if first and begins == start else begins) - start
        return wanted

    def encode(self, plan: Plan, sequence: Sequence, rows: int) -> None:
        """Gives the rest of the step to the tile that the sequence has stopped at, if any.

        The tower holds one tile's state, so one that it has begun for another goes first.
        """
        reached = sequence.computed + rows
        tile = next(iter(_tiles_within(sequence, reached, reached + 1)), None)
        if not tile or self._features(sequence, tile) is not None:
            return
        until = self._pacer.time_with_tower(plan.shape, plan.prefill_rows, plan.has_streams)
        if until is None:
            return
        if not self._begun or self._begun[0].computed >= self._begun[1].end:
            self._begun = sequence, tile
        plan.encodes_for, tile = self._begun
        plan.encoding = Encoding(tile, until, self._pacer.cost.tower)

    def attach(self, batch: Batch, chunks: list[Chunk]) -> None:
        """Adds the features and the coordinates of the step's rows."""
        if self._sight is BLIND:
            return
        row = 0
        for chunk in chunks:
            sequence, start, end = chunk.sequence, chunk.start, chunk.start + len(chunk.tokens)
            for tile in _tiles_within(sequence, start, end):
                first = max(start, tile.start)
                values = self._held[sequence][tile][first - tile.start : end - tile.start]
                last_seen = tile.end - 1 if self._sight.two_way else 0
                batch.features.append(
                    FeatureRows(row + first - start, values, self._sight.stand_in, last_seen)
                )
                if tile.end <= end:
                    del self._held[sequence][tile]
            if sequence.tiles and self._sight.gridded:
                batch.coordinates.append((row, _coordinates(sequence.tiles, start, end)))
            row += len(chunk.tokens)

    def commit(self, encoded: Encoded) -> None:
        assert self._begun
        sequence, tile = self._begun
        self._pacer.cost.observe_tower(encoded.rate)
        if (features := encoded.features) is not None:
            self._held[sequence][tile], self._begun = features, None
            if features.nbytes <= self._recent.maxsize:
                self._recent[_key(sequence, tile)] = features

    def forget(self, sequence: Sequence) -> None:
        self._held.pop(sequence, None)
        if self._begun and self._begun[0] is sequence:
            self._begun = None

    def _features(self, sequence: Sequence, tile: Tile) -> Any:
        held = self._held[sequence]
        if tile not in held and (recent := self._recent.get(_key(sequence, tile))) is not None:
            held[tile] = recent
        return held.get(tile)


def _key(sequence: Sequence, tile: Tile) -> bytes:
    """Features are shared only by those who share KV, or a quick answer would tell of another's."""
    return tile.digest + sequence.hashes.namespace


def _tiles_within(sequence: Sequence, start: int, end: int) -> list[Tile]:
    if start >= sequence.prompt_length:
        return []
    return [tile for tile in sequence.tiles if max(tile.start, start) < min(tile.end, end)]


def _coordinates(tiles: tuple[Tile, ...], start: int, end: int) -> Any:
    """For each position a time, a row and a column. In text the three are equal."""
    positions = np.arange(start, end, dtype=np.int32)
    coordinates, skipped = np.repeat(positions[:, None], 3, 1), 0
    for tile in tiles:
        if tile.start < end and start < tile.end:
            own = (tile.start <= positions) & (positions < tile.end)
            row, column = np.divmod(positions[own] - tile.start, tile.columns)
            coordinates[own] = tile.start - skipped + np.stack([0 * row, row, column], 1)
        saved = tile.tokens - max(tile.rows, tile.columns)
        coordinates[max(tile.end - start, 0) :] -= saved
        skipped += saved
    return coordinates
