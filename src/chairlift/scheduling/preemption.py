"""Who gives up memory when it runs out, and whether their state is swapped or recomputed."""

import math
from typing import NamedTuple

from chairlift.cache.groups import Cache, Entries
from chairlift.cache.pool import BlockPool, Budget
from chairlift.scheduling.batch import Outcome, SwapOp
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.counters import Counters
from chairlift.scheduling.plan import Plan
from chairlift.scheduling.sequence import Sequence

_Places = dict[tuple[int, int], list[int]]  # in the scratch file, for each entry of a table


class _Preempted(NamedTuple):
    shared: int  # leading tokens that others held too, so they were neither lost nor written
    computed: int
    places: _Places  # empty when it is to be recomputed


class Preemptor:
    def __init__(
        self, method: str, cache: Cache, scratch_blocks: int, cost: CostModel, counters: Counters
    ) -> None:
        self.scratch = BlockPool(Budget(scratch_blocks))
        self._method, self._cache, self._cost, self._counters = method, cache, cost, counters
        self._preempted: dict[Sequence, _Preempted] = {}
        self._lost = 1.0  # the share of preempted KV that has left the prefix cache by its return
        self._unit = cache.layout.swap_bytes
        self._places = [cache.layout.places(group) for group in range(len(cache.layout.groups))]

    def victims(self, candidates: list[Sequence]) -> list[Sequence]:
        """To be popped: the least urgent, then whoever frees memory most cheaply, the latest."""

        def merit(sequence: Sequence) -> tuple[object, ...]:
            freed = self._cache.bytes_freed(sequence.hashes) / self._unit
            price = self.price(sequence) / freed if freed else math.inf
            return sequence.rank.effective_priority, -round(price, 6), sequence.rank

        return sorted(candidates, key=merit)

    def price(self, sequence: Sequence) -> float:
        """The seconds that preempting it is expected to cost."""
        return min(self._prices(sequence))

    def preempt(self, sequence: Sequence) -> SwapOp | None:
        """Takes a sequence's blocks away, and says which of them to save first."""
        self._counters.preemptions += 1
        sequence.preemptions += 1
        sequence.reached = max(sequence.reached, sequence.computed)
        recompute, swap = self._prices(sequence)
        saved = self._cache.unshared(sequence.hashes) if swap < recompute else {}
        places = {
            (group, index): [self.scratch.allocate() for _ in range(self._places[group])]
            for group, index in saved
        }
        self._preempted[sequence] = _Preempted(
            self._cache.shared(sequence.hashes), sequence.computed, places
        )
        self._cache.release(sequence.hashes)
        sequence.computed = 0
        return _move(saved, places) if saved else None

    def resume(self, sequence: Sequence) -> SwapOp | None:
        """Says what to read back, for a sequence that has again taken what the cache had."""
        if (was := self._preempted.get(sequence)) is None:
            return None
        if (unshared := was.computed - was.shared) > 0:
            missing = min(max(was.computed - sequence.computed, 0), unshared)
            self._lost += 0.2 * (missing / unshared - self._lost)
        if was.places and was.computed > sequence.computed:
            entries = self._cache.restore(sequence.hashes, was.computed, was.places)
            if entries is not None:
                sequence.computed = was.computed
                return _move(entries, was.places)
        self.forget(sequence)
        return None

    def commit(self, plan: Plan, outcome: Outcome) -> None:
        """What the disk has failed to write or to read is recomputed instead."""
        blocks = 0
        for sequence, swap in (plan.swap_out | plan.swap_in).items():
            if swap in outcome.failed_moves:
                self.forget(sequence)
                self._cache.release(sequence.hashes)
                sequence.computed = 0
            else:
                blocks += len(swap.parts)
        for sequence in plan.swap_in:
            self.forget(sequence)
        if blocks:
            self._counters.swapped_blocks += blocks
            self._cost.observe_moves(blocks, outcome.move_seconds)

    def forget(self, sequence: Sequence) -> None:
        if was := self._preempted.pop(sequence, None):
            self.scratch.release(place for each in was.places.values() for place in each)

    def _prices(self, sequence: Sequence) -> tuple[float, float]:
        """Expected seconds to recompute its state, and to swap it; infinite where ruled out."""
        start = self._cache.shared(sequence.hashes)
        places = sum(self._places[group] for group, _ in self._cache.unshared(sequence.hashes))
        recompute = self._lost * self._cost.recompute(start, sequence.computed)
        swap = self._cost.move * places * (1 + self._lost)
        if self._method == "recompute" or places > self.scratch.available:
            return recompute, math.inf
        return (math.inf if self._method == "swap" else recompute), swap


def _move(entries: Entries, places: _Places) -> SwapOp:
    return SwapOp(
        [
            (group, block, part, place)
            for (group, index), block in entries.items()
            for part, place in enumerate(places[group, index])
        ]
    )
