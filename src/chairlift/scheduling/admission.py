"""Whether one more request fits beside those that run, from running totals."""

from chairlift.cache.groups import Cache
from chairlift.config import BLOCK
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.sequence import Sequence


class Admission:
    """Lasts for one plan. Everyone is left room for a block's worth of tokens."""

    def __init__(self, cache: Cache, pacer: Pacer, running: list[Sequence]) -> None:
        self._cache = cache
        self._pacer = pacer
        self._reserved = {sequence: self._need(sequence) for sequence in running}
        self._total = sum(self._reserved.values())
        self._decodes = pacer.cost.empty.plus_decodes([len(s.tokens) for s in running])

    def fits(self, sequence: Sequence) -> bool:
        """Its whole prompt has to fit, and all of them have to decode within the gap target."""
        spare = self._cache.snapshot_bytes if self._reserved else 0  # or a full pool gets no hits
        if self._total + spare + self._need(sequence, sequence.reusable) > self._cache.available:
            return False
        return self._pacer.can_carry(self._decodes.plus_decodes([len(sequence.tokens)]))

    def add(self, sequence: Sequence) -> None:
        self._reserved[sequence] = need = self._need(sequence)
        self._total += need
        self._decodes = self._decodes.plus_decodes([len(sequence.tokens)])

    def remove(self, sequence: Sequence) -> None:
        self._total -= self._reserved.pop(sequence)
        self._decodes = self._decodes.plus_decodes([len(sequence.tokens)], times=-1)

    def _need(self, sequence: Sequence, reusable: int = 0) -> int:
        length = len(sequence.tokens)
        ahead = max(min(length + BLOCK, sequence.limit - 1), length)
        return self._cache.bytes_needed(sequence.hashes, ahead, reusable)
