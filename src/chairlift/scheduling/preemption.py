"""Who gives up KV memory when it runs out, and whether that KV is swapped or recomputed."""

import math
from typing import NamedTuple

from chairlift.cache.interface import Cache
from chairlift.cache.pool import BlockPool, blocks_for
from chairlift.config import BLOCK
from chairlift.scheduling.batch import Move
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.sequence import Sequence


class _Parked(NamedTuple):
    first: int  # blocks before this one were shared, so they were neither lost nor written
    computed: int
    places: list[int]  # in the scratch file; empty when it is to be recomputed


class Preemptor:
    def __init__(self, method: str, cache: Cache, scratch: BlockPool, cost: CostModel) -> None:
        self._method = method
        self._cache = cache
        self._scratch = scratch
        self._cost = cost
        self._parked: dict[Sequence, _Parked] = {}
        self._lost = 1.0  # the share of parked KV that has left the prefix cache by its return

    def victims(self, candidates: list[Sequence]) -> list[Sequence]:
        """To be popped: the least urgent, then whoever frees a block most cheaply, the latest."""

        def merit(sequence: Sequence) -> tuple[object, ...]:
            freed = len(self._cache.table(sequence.keys)) - self._shared(sequence)
            price = min(self._prices(sequence)) / freed if freed else math.inf
            return sequence.params.priority, -round(price, 6), sequence.rank

        return sorted(candidates, key=merit)

    def park(self, sequence: Sequence) -> Move | None:
        """Takes a sequence's blocks away, and says which of them to save first."""
        first = self._shared(sequence)
        recompute, swap = self._prices(sequence)
        blocks = self._cache.table(sequence.keys)[first : blocks_for(sequence.computed)]
        places = [self._scratch.allocate() for _ in blocks] if swap < recompute else []
        self._parked[sequence] = _Parked(first, sequence.computed, places)
        self._cache.release(sequence.keys)
        sequence.computed = 0
        return Move(blocks, places) if places else None

    def resume(self, sequence: Sequence) -> Move | None:
        """Says what to read back, for a sequence that has again taken what the cache had."""
        if (parked := self._parked.get(sequence)) is None:
            return None
        if (own := parked.computed - parked.first * BLOCK) > 0:
            missing = min(max(parked.computed - sequence.computed, 0), own)
            self._lost += 0.2 * (missing / own - self._lost)
        kept = sequence.computed // BLOCK
        places = parked.places[kept - parked.first :] if kept >= parked.first else []
        if not places:
            self.forget(sequence)
            return None
        return Move(self._cache.table(sequence.keys)[kept : kept + len(places)], places)

    def restored(self, sequence: Sequence) -> None:
        if sequence in self._parked:
            sequence.computed = self._parked[sequence].computed
            self.forget(sequence)

    def forget(self, sequence: Sequence) -> None:
        if parked := self._parked.pop(sequence, None):
            self._scratch.release(parked.places)

    def _shared(self, sequence: Sequence) -> int:
        return self._cache.shared(sequence.keys, sequence.computed) // BLOCK

    def _prices(self, sequence: Sequence) -> tuple[float, float]:
        """Expected seconds to recompute its KV, and to swap it; infinite where ruled out."""
        start = self._shared(sequence) * BLOCK
        blocks = blocks_for(sequence.computed - start)
        work, costs = self._cost.empty.plus(start, sequence.computed - start, 0), self._cost.costs
        recompute = self._lost * ((costs.row + costs.routed) * work.rows + costs.pair * work.pairs)
        swap = self._cost.move * blocks * (1 + self._lost)
        if self._method == "recompute" or blocks > self._scratch.available:
            return recompute, math.inf
        return (math.inf if self._method == "swap" else recompute), swap
