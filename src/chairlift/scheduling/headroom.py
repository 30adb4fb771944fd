"""Whether one more sequence fits beside those that run, in memory and in the gap target."""

from chairlift.cache.groups import Cache
from chairlift.config import BLOCK
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.sequence import Sequence


class Headroom:
    """Keeps running totals for one step. Everyone is left room for a block's worth of tokens."""

    def __init__(self, cache: Cache, pacer: Pacer, running: list[Sequence]) -> None:
        self._cache, self._pacer, self._running = cache, pacer, running
        self._reserved: dict[Sequence, int] = {}
        self._total = 0
        self._decodes = pacer.cost.empty

    def fits(self, sequence: Sequence) -> bool:
        """All of them have to decode within the gap target, and its whole prompt has to fit."""
        if not self._reserved:  # only now, since in most steps no slot is free
            self._count(self._running)
        if not self._pacer.can_carry(self._decodes.plus_decodes([len(sequence.tokens)])):
            return False
        spare = self._cache.snapshot_bytes if self._running else 0  # or a full pool gets no hits
        need = self._need(sequence, sequence.reusable)
        return self._total + spare + need <= self._cache.available

    def add(self, sequence: Sequence) -> None:
        self._count([sequence])

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._reserved:
            self._total -= self._reserved.pop(sequence)
            self._decodes = self._decodes.plus_decodes([len(sequence.tokens)], times=-1)

    def _count(self, sequences: list[Sequence]) -> None:
        needs = {sequence: self._need(sequence) for sequence in sequences}
        self._reserved |= needs
        self._total += sum(needs.values())
        self._decodes = self._decodes.plus_decodes([len(s.tokens) for s in sequences])

    def _need(self, sequence: Sequence, reusable: int = 0) -> int:
        length = len(sequence.tokens)
        ahead = max(min(length + BLOCK, sequence.limit - 1), length)
        return self._cache.bytes_needed(sequence.hashes, ahead, reusable)
