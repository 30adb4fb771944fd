"""Who gives up memory when it runs out, and whether their state is swapped or recomputed."""

import math
from typing import NamedTuple

from chairlift.cache.groups import Cache, Entries
from chairlift.cache.pool import BlockPool
from chairlift.scheduling.batch import Move
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.sequence import Sequence

_Places = dict[tuple[int, int], list[int]]  # in the scratch file, for each entry of a table


class _Parked(NamedTuple):
    shared: int  # leading tokens that others held too, so they were neither lost nor written
    computed: int
    places: _Places  # empty when it is to be recomputed


class Preemptor:
    def __init__(self, method: str, cache: Cache, scratch: BlockPool, cost: CostModel) -> None:
        self._method = method
        self._cache = cache
        self._scratch = scratch
        self._cost = cost
        self._parked: dict[Sequence, _Parked] = {}
        self._lost = 1.0  # the share of parked KV that has left the prefix cache by its return
        self._unit = cache.layout.swap_bytes
        self._places = [cache.layout.places(group) for group in range(len(cache.layout.groups))]

    def victims(self, candidates: list[Sequence]) -> list[Sequence]:
        """To be popped: the least urgent, then whoever frees memory most cheaply, the latest."""

        def merit(sequence: Sequence) -> tuple[object, ...]:
            freed = self._cache.alone(sequence.hashes) / self._unit
            price = self.price(sequence) / freed if freed else math.inf
            return sequence.urgency, -round(price, 6), sequence.rank

        return sorted(candidates, key=merit)

    def price(self, sequence: Sequence) -> float:
        """The seconds that preempting it is expected to cost."""
        return min(self._prices(sequence))

    def park(self, sequence: Sequence) -> Move | None:
        """Takes a sequence's blocks away, and says which of them to save first."""
        recompute, swap = self._prices(sequence)
        saved = self._cache.unshared(sequence.hashes) if swap < recompute else {}
        places = {
            (group, index): [self._scratch.allocate() for _ in range(self._places[group])]
            for group, index in saved
        }
        self._parked[sequence] = _Parked(
            self._cache.shared(sequence.hashes), sequence.computed, places
        )
        self._cache.release(sequence.hashes)
        sequence.computed = 0
        return _move(saved, places) if saved else None

    def resume(self, sequence: Sequence) -> Move | None:
        """Says what to read back, for a sequence that has again taken what the cache had."""
        if (parked := self._parked.get(sequence)) is None:
            return None
        if (own := parked.computed - parked.shared) > 0:
            missing = min(max(parked.computed - sequence.computed, 0), own)
            self._lost += 0.2 * (missing / own - self._lost)
        if parked.places and parked.computed > sequence.computed:
            entries = self._cache.restore(sequence.hashes, parked.computed, parked.places)
            if entries is not None:
                sequence.computed = parked.computed
                return _move(entries, parked.places)
        self.forget(sequence)
        return None

    def forget(self, sequence: Sequence) -> None:
        if parked := self._parked.pop(sequence, None):
            self._scratch.release(place for each in parked.places.values() for place in each)

    def _prices(self, sequence: Sequence) -> tuple[float, float]:
        """Expected seconds to recompute its state, and to swap it; infinite where ruled out."""
        start = self._cache.shared(sequence.hashes)
        places = sum(self._places[group] for group, _ in self._cache.unshared(sequence.hashes))
        recompute = self._lost * self._cost.recompute(start, sequence.computed)
        swap = self._cost.move * places * (1 + self._lost)
        if self._method == "recompute" or places > self._scratch.available:
            return recompute, math.inf
        return (math.inf if self._method == "swap" else recompute), swap


def _move(entries: Entries, places: _Places) -> Move:
    return Move(
        [
            (group, block, part, place)
            for (group, index), block in entries.items()
            for part, place in enumerate(places[group, index])
        ]
    )
