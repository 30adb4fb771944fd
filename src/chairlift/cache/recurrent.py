"""The cache of layers whose state stands for all earlier tokens, and cannot be cut back.

Index i of a table is the state after token i. A step reads the one before its first token, and
writes those that have a block. The same block at both ends is an update in place. A published
block is a snapshot, and is never written again. Each guess gets a block of its own.
"""

from collections.abc import Container

from chairlift.cache.keys import Keys
from chairlift.cache.kind import Kind, Table
from chairlift.cache.pool import COMMON, COSTLY, BlockPool
from chairlift.cache.snapshots import Snapshots
from chairlift.config import BLOCK

_NONE = -1
_LONG = 1024  # tokens: a snapshot that saves so many should not make way for trivial ones


class Recurrent(Kind):
    span = 1

    def __init__(self, pool: BlockPool, caching: bool, spacing: int) -> None:
        super().__init__(pool, caching)
        self._snapshots = Snapshots(spacing)

    def needs(self, length: int) -> range:
        return range(max(length - 1, 0), length)

    def hit(self, keys: Keys, limit: int, stored: Container[bytes] = ()) -> int:
        computed = self.table(keys).computed
        lengths = range(limit - limit % BLOCK, computed, -BLOCK)
        return next((n for n in lengths if self.has(keys, n - 1, n, stored)), computed)

    def wanted(self, computed: int, length: int, guesses: int) -> int:
        from_snapshot = computed > 0 and computed % BLOCK == 0
        return from_snapshot + 1 + guesses

    def missing(self, keys: Keys, length: int, guesses: int) -> int:
        table = self.table(keys)
        writable = sum(not self.pool.is_published(block) for block in table.blocks.values())
        return max(1 + guesses - writable - len(table.blank), 0)

    def grow(self, keys: Keys, length: int, guesses: int) -> None:
        table = self.tables[keys]
        if self._caching:
            self._snapshots.follow(keys)
        if table.computed and not table.blocks:  # its state is about to be swapped in
            table.put(
                table.computed - 1, table.blank.pop() if table.blank else self.pool.allocate()
            )
        table.blank += [self.pool.allocate() for _ in range(self.missing(keys, length, guesses))]

    def announce(self, keys: Keys, start: int, known: int, end: int) -> None:
        """A step runs a chunk after any other that writes the snapshot which it starts from."""
        table, pool = self.tables[keys], self.pool
        if start:
            table.edits[start - 1] = table.blocks[start - 1]
        if known > start:
            in_place = start and not pool.is_published(table.blocks[start - 1])
            table.put(known - 1, table.blocks.pop(start - 1) if in_place else table.blank.pop())
            self._take_snapshots(keys, table, start, known)
        for index in range(max(start, known), end):
            table.put(index, table.blank.pop())

    def commit(self, keys: Keys, length: int) -> None:
        table = self.tables[keys]
        for index in sorted(table.blocks):
            if index >= length:
                table.edits[index] = _NONE
            elif (index + 1) % BLOCK == 0 and self._is_due(keys, index + 1):
                self._publish(keys, table, index + 1)
            if index != length - 1:
                self.pool.release([table.blocks.pop(index)])
        self.pool.release(table.blank)
        table.computed, table.blank = length, []

    def release(self, keys: Keys) -> None:
        super().release(keys)
        self._snapshots.forget(keys)

    def _take_snapshots(self, keys: Keys, table: Table, start: int, end: int) -> None:
        """One at the end is the state itself. One before it is taken only if there is room."""
        for length in range(start - start % BLOCK + BLOCK, end + 1, BLOCK):
            spare = 0 if self._snapshots.is_fork(keys, length) else 1  # for one at a fork
            if self._is_due(keys, length) and (length == end or self.pool.available > spare):
                if length < end:
                    table.put(length - 1, self.pool.allocate())
                self._publish(keys, table, length)

    def _is_due(self, keys: Keys, length: int) -> bool:
        return (
            self._caching
            and self._snapshots.is_due(keys, length)
            and self.pool.find(keys[length // BLOCK - 1]) is None
        )

    def _publish(self, keys: Keys, table: Table, length: int) -> None:
        self.pool.publish(table.blocks[length - 1], keys[length // BLOCK - 1], keys.owner)
        if (common := self._snapshots.is_fork(keys, length)) or length >= _LONG:
            self.pool.value(table.blocks[length - 1], COMMON if common else COSTLY)
        outdated = self._snapshots.outdated_by(keys, length)
        if outdated and (block := self.pool.find(outdated)) is not None:
            self.pool.evict(block)
