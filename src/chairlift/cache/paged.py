"""The cache of attention layers: the KV of every token, or of those within a window."""

from collections.abc import Container

from chairlift.cache.hashes import BlockHashes
from chairlift.cache.kind import NO_TABLE, Kind
from chairlift.cache.layout import blocks_for
from chairlift.cache.pool import BlockPool
from chairlift.config import BLOCK

_ENDLESS = 2**40


class Paged(Kind):
    """With no window, a sequence takes all its blocks at once. With one, a `chunk` at a time."""

    span = BLOCK

    def __init__(self, pool: BlockPool, caching: bool, window: int | None, chunk: int) -> None:
        super().__init__(pool, caching)
        self._behind = window - 1 if window else _ENDLESS
        self._ahead = chunk if window else _ENDLESS
        self._most = blocks_for(self._behind + self._ahead) + 1

    def needs(self, length: int) -> range:
        return range(self._first(length), blocks_for(length))

    def hit(self, hashes: BlockHashes, limit: int, stored: Container[bytes] = ()) -> int:
        longest, gap = self.table(hashes).computed, -1
        for index in range(longest // BLOCK, limit // BLOCK):
            if not self.has(hashes, index, limit, stored):
                gap = index
                if gap >= self._first(limit):
                    break
            if gap < self._first(end := (index + 1) * BLOCK):
                longest = end
        return longest

    def wanted(self, computed: int, length: int, guesses: int) -> int:
        return min(blocks_for(length + guesses) - self._first(computed), self._most)

    def missing(self, hashes: BlockHashes, length: int, guesses: int) -> int:
        table = self.tables.get(hashes, NO_TABLE)
        if length + guesses <= table.room:  # as for most tokens
            return 0
        return max(self.wanted(table.computed, length, guesses) - len(table.blocks), 0)

    def grow(self, hashes: BlockHashes, length: int, guesses: int) -> None:
        table = self.tables[hashes]
        end = blocks_for(min(length + guesses, table.computed + self._ahead))
        for index in range(max(self._first(table.computed), table.room // BLOCK), end):
            if index not in table.blocks:
                table.put(index, self.pool.allocate())
        table.room = max(table.room, end * BLOCK)

    def publish(self, hashes: BlockHashes, start: int, known: int, end: int) -> None:
        """A step stores all of a layer's keys and values before it reads any."""
        table = self.tables[hashes]
        while table.published < known // BLOCK and self._caching:
            self.pool.publish(table.blocks[table.published], hashes[table.published], hashes.owner)
            table.published += 1

    def commit(self, hashes: BlockHashes, length: int) -> None:
        table = self.tables[hashes]
        if table.published < length // BLOCK:  # a guess that was right has filled a block
            self.publish(hashes, length, length, length)
        if length > self._behind and self._first(length) > self._first(table.computed):
            passed = range(self._first(table.computed), self._first(length))
            self.pool.release(map(table.blocks.pop, passed))
        table.computed = length

    def _first(self, length: int) -> int:
        return (length - self._behind) // BLOCK if length > self._behind else 0
