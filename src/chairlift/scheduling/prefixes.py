"""What a prompt need not compute, since it is in memory or on disk, and what is saved to disk."""

from collections import deque

from chairlift.cache.groups import Cache, Stored
from chairlift.config import BLOCK
from chairlift.scheduling.batch import Batch, Keyed, Outcome, Read
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.counters import Counters
from chairlift.scheduling.plan import Chunk
from chairlift.scheduling.sequence import Sequence

_CATCH_UP = 2  # blocks of each group that a paced step saves beyond those that it computes


class Prefixes:
    """A read fills the sequence's own blocks, and nobody can find those until it has ended well."""

    def __init__(self, stored: Stored, cache: Cache, cost: CostModel, counters: Counters) -> None:
        self.reading: dict[Sequence, Read] = {}
        self._stored, self._cache, self._cost, self._counters = stored, cache, cost, counters
        self._begun: list[Read] = []  # both since the last batch
        self._cancelled: list[Read] = []
        self._offered: dict[Sequence, int] = {}  # the leading blocks that were queued for saving
        self._unsaved: deque[tuple[int, bytes]] = deque()

    def take_cached(self, sequence: Sequence) -> None:
        """Tried before every chunk, so requests that arrive together compute a prefix once."""
        before = max(sequence.computed, sequence.reached)
        sequence.computed = self._cache.adopt(sequence.hashes, sequence.reusable)
        self._count_cached(sequence, before)

    def is_behind_a_read(self, sequence: Sequence) -> bool:
        """An earlier prompt of its client's is being read, and may bring its prefix too."""
        readers = (other for other in self.reading if other.client == sequence.client)
        return any(other.rank < sequence.rank for other in readers)

    def start_read(self, sequence: Sequence) -> bool:
        """Starts to read its prefix from the disk, if that is quicker than computing it."""
        if not self._stored:
            return False
        cache, hashes, start = self._cache, sequence.hashes, sequence.computed
        if (length := cache.longest_hit(hashes, sequence.reusable, self._stored)) <= start:
            return False
        unfound = set(cache.unfound(hashes, length))
        places = sum(cache.layout.places(group) for group, _ in unfound)
        if not unfound or self._cost.move * places >= self._cost.recompute(start, length):
            return False
        if (entries := cache.restore(hashes, length, unfound)) is None:
            return False
        read = Read([Keyed(g, block, cache.key(hashes, g, i)) for (g, i), block in entries.items()])
        self.reading[sequence] = read
        self._begun.append(read)
        sequence.computed, sequence.reached = length, max(sequence.reached, start)
        return True

    def add_transfers(self, batch: Batch, chunks: list[Chunk], paced: bool) -> None:
        """Reads and saves come last: whatever the cache can find then is whole after the step."""
        if not self._stored:
            return
        batch.reads, batch.cancelled = self._begun, self._cancelled
        self._begun, self._cancelled = [], []
        for chunk in chunks:
            self._offer(chunk.sequence, chunk.start + len(chunk.tokens))
        most = len(self._stored) * (len(batch.tokens) // BLOCK + _CATCH_UP)
        saves: dict[tuple[int, bytes], Keyed] = {}
        while self._unsaved and not (paced and len(saves) == most):
            group, key = self._unsaved.popleft()
            block = self._cache.find(group, key)
            if block is not None and key not in self._stored[group]:
                saves[group, key] = Keyed(group, block, key)
        batch.saves = [*saves.values()]

    def commit(self, outcome: Outcome) -> None:
        for sequence in [s for s, read in self.reading.items() if read in outcome.reads]:
            read = self.reading.pop(sequence)
            if (seconds := outcome.reads[read]) is None:
                self._start_over(sequence)
            else:
                places = sum(self._cache.layout.places(each.group) for each in read.blocks)
                self._cost.observe_moves(places, seconds)
                self._cache.commit(sequence.hashes, sequence.computed)
                self._count_cached(sequence, sequence.reached)

    def cancel(self, sequence: Sequence) -> None:
        if read := self.reading.pop(sequence, None):
            self._cancelled.append(read)
            self._start_over(sequence)

    def forget(self, sequence: Sequence) -> None:
        self.cancel(sequence)
        self._offered.pop(sequence, None)

    def _count_cached(self, sequence: Sequence, before: int) -> None:
        if not sequence.preemptions and sequence.computed > before:
            sequence.cached += sequence.computed - before
            self._counters.cached_tokens += sequence.computed - before

    def _offer(self, sequence: Sequence, end: int) -> None:
        """An answer is saved only once a later prompt has repeated it."""
        blocks = range(self._offered.get(sequence, 0), min(end, sequence.prompt_length) // BLOCK)
        if blocks:
            self._offered[sequence] = blocks.stop
            groups = range(len(self._stored))
            self._unsaved += (
                (group, sequence.hashes[index]) for index in blocks for group in groups
            )

    def _start_over(self, sequence: Sequence) -> None:
        """Its slot is opened again, or a step would write states to the blocks that it had."""
        self._cache.release(sequence.hashes)
        sequence.computed, sequence.opened_in = 0, None
