"""The cache of layers that keep every token's keys and values, in blocks from one pool."""

from dataclasses import dataclass, field

from chairlift.cache.keys import Keys
from chairlift.cache.pool import BlockPool, blocks_for
from chairlift.config import BLOCK


@dataclass(slots=True)
class _Table:
    blocks: list[int] = field(default_factory=list)
    published: int = 0  # these count leading blocks
    unchanged: int = 0


class FullCache:
    def __init__(self, pool: BlockPool, block_bytes: int, caching: bool) -> None:
        self._pool = pool
        self._block_bytes = block_bytes
        self._caching = caching
        self._tables: dict[Keys, _Table] = {}

    @property
    def capacity(self) -> int:
        return self._pool.size * self._block_bytes

    @property
    def available(self) -> int:
        return self._pool.available * self._block_bytes

    def longest_hit(self, keys: Keys, limit: int) -> int:
        return BLOCK * len(self._cached(keys, 0, limit))

    def adopt(self, keys: Keys, computed: int, limit: int) -> int:
        if not (found := self._cached(keys, computed, limit)):
            return computed
        table = self._tables.setdefault(keys, _Table())
        first, last = computed // BLOCK, computed // BLOCK + len(found)
        for block in found:
            self._pool.share(block)
        self._pool.release(table.blocks[first:last])
        table.blocks[first:last] = found
        table.unchanged = min(table.unchanged, first)
        return last * BLOCK

    def shortfall(self, keys: Keys, length: int, reusable: int = 0) -> int:
        missing = blocks_for(length) - len(self.table(keys))
        if reusable:
            missing -= sum(self._pool.holders(b) > 0 for b in self._cached(keys, 0, reusable))
        return missing * self._block_bytes if missing > 0 else 0

    def grow(self, keys: Keys, length: int) -> None:
        blocks = self._tables.setdefault(keys, _Table()).blocks
        blocks += [self._pool.allocate() for _ in range(blocks_for(length) - len(blocks))]

    def commit(self, keys: Keys, length: int) -> None:
        table = self._tables[keys]
        while table.published < length // BLOCK and self._caching:
            self._pool.publish(table.blocks[table.published], keys[table.published])
            table.published += 1

    announce = commit  # a step stores all of a layer's keys and values before it reads any

    def release(self, keys: Keys) -> None:
        self._pool.release(reversed(self.table(keys)))  # a tail needs its head
        self._tables.pop(keys, None)

    def shared(self, keys: Keys, length: int) -> int:
        full = self.table(keys)[: length // BLOCK]
        alone = (index for index, block in enumerate(full) if self._pool.holders(block) == 1)
        return BLOCK * next(alone, len(full))

    def table(self, keys: Keys) -> list[int]:
        return table.blocks if (table := self._tables.get(keys)) else []

    def edits(self, keys: Keys) -> range:
        table = self._tables[keys]
        first, table.unchanged = table.unchanged, len(table.blocks)
        return range(first, table.unchanged)

    def _cached(self, keys: Keys, start: int, limit: int) -> list[int]:
        """The cached blocks that run on from the one holding `start`, and end by `limit`."""
        found = []
        for index in range(start // BLOCK, limit // BLOCK if self._caching else 0):
            if (block := self._pool.find(keys[index])) is None:
                break
            found.append(block)
        return found
