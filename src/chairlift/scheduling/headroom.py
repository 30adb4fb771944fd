"""Whether one more sequence fits beside those that run, in the gap target and in memory."""

from chairlift.cache.groups import Cache
from chairlift.config import BLOCK
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.sequence import Sequence


class Headroom:
    """Keeps totals for one step's admissions, so that each costs the same however many run."""

    def __init__(self, cache: Cache, pacer: Pacer, running: list[Sequence]) -> None:
        self._cache, self._pacer, self._running = cache, pacer, running
        lengths = [len(sequence.tokens) for sequence in running]
        self._decodes = pacer.cost.empty.plus_decodes(lengths)
        self._tokens = sum(lengths)
        self._reserved: dict[Sequence, int] = {}  # worked out only when memory is tight
        self._total = 0

    def fits(self, sequence: Sequence) -> bool:
        """Its whole prompt has to fit, with room for a block's worth of tokens left to everyone."""
        length, cache = len(sequence.tokens), self._cache
        if not self._pacer.can_carry(self._decodes.plus_decodes([length])):
            return False
        spare = cache.snapshot_bytes if self._running else 0  # or a full pool gets no hits
        room, count = cache.available - spare, len(self._running) + 1
        if cache.most_bytes(count, self._tokens + length + count * BLOCK) <= room:
            return True
        if not self._reserved:
            self._reserved = {running: self._need(running) for running in self._running}
            self._total = sum(self._reserved.values())
        return self._total + self._need(sequence, sequence.reusable) <= room

    def add(self, sequence: Sequence) -> None:
        self._decodes = self._decodes.plus_decodes([len(sequence.tokens)])
        self._tokens += len(sequence.tokens)
        if self._reserved:
            self._reserved[sequence] = self._need(sequence)
            self._total += self._reserved[sequence]

    def remove(self, sequence: Sequence) -> None:
        self._decodes = self._decodes.plus_decodes([len(sequence.tokens)], times=-1)
        self._tokens -= len(sequence.tokens)
        self._total -= self._reserved.pop(sequence, 0)

    def _need(self, sequence: Sequence, reusable: int = 0) -> int:
        length = len(sequence.tokens)
        ahead = max(min(length + BLOCK, sequence.limit - 1), length)
        return self._cache.bytes_needed(sequence.hashes, ahead, reusable)
