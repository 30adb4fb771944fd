"""The cache of layers whose state stands for all earlier tokens, and cannot be cut back.

Index i of a table is the state after token i. A step reads the one before its first token, and
writes those that have a block. The same block at both ends is an update in place. A published
block is a snapshot, and is never written again. Each guess gets a block of its own.
"""

from collections.abc import Container

from chairlift.cache.hashes import BlockHashes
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

    def hit(self, hashes: BlockHashes, limit: int, stored: Container[bytes] = ()) -> int:
        computed = self.table(hashes).computed
        lengths = range(limit - limit % BLOCK, computed, -BLOCK)
        return next((n for n in lengths if self.has(hashes, n - 1, n, stored)), computed)

    def wanted(self, computed: int, length: int, guesses: int) -> int:
        from_snapshot = computed > 0 and computed % BLOCK == 0
        return from_snapshot + 1 + guesses

    def missing(self, hashes: BlockHashes, length: int, guesses: int) -> int:
        table = self.table(hashes)
        missing = 1 + guesses - len(table.blank)
        for block in table.blocks.values():
            if not self.pool.is_published(block):  # so it can be written
                missing -= 1
        return max(missing, 0)

    def grow(self, hashes: BlockHashes, length: int, guesses: int) -> None:
        table = self.tables[hashes]
        if self._caching:
            self._snapshots.follow(hashes)
        if table.computed and not table.blocks:  # its state is about to be swapped in
            table.put(
                table.computed - 1, table.blank.pop() if table.blank else self.pool.allocate()
            )
        table.blank += [self.pool.allocate() for _ in range(self.missing(hashes, length, guesses))]

    def publish(self, hashes: BlockHashes, start: int, known: int, end: int) -> None:
        """A step runs a chunk after any other that writes the snapshot which it starts from."""
        table, pool = self.tables[hashes], self.pool
        if start:
            table.edits[start - 1] = table.blocks[start - 1]
        if known > start:
            in_place = start and not pool.is_published(table.blocks[start - 1])
            table.put(known - 1, table.blocks.pop(start - 1) if in_place else table.blank.pop())
            if known // BLOCK > start // BLOCK:
                self._take_snapshots(hashes, table, start, known)
        for index in range(max(start, known), end):
            table.put(index, table.blank.pop())

    def commit(self, hashes: BlockHashes, length: int) -> None:
        table = self.tables[hashes]
        for index in sorted(table.blocks):
            if index >= length:
                table.edits[index] = _NONE
            elif (index + 1) % BLOCK == 0 and self._is_due(hashes, index + 1):
                self._keep_snapshot(hashes, table, index + 1)
            if index != length - 1:
                self.pool.release([table.blocks.pop(index)])
        if table.blank:
            self.pool.release(table.blank)
            table.blank = []
        table.computed = length

    def release(self, hashes: BlockHashes) -> None:
        super().release(hashes)
        self._snapshots.forget(hashes)

    def _take_snapshots(self, hashes: BlockHashes, table: Table, start: int, end: int) -> None:
        """One at the end is the state itself. One before it is taken only if there is room."""
        for length in range(start - start % BLOCK + BLOCK, end + 1, BLOCK):
            spare = 0 if self._snapshots.is_fork(hashes, length) else 1  # for one at a fork
            if self._is_due(hashes, length) and (length == end or self.pool.available > spare):
                if length < end:
                    table.put(length - 1, self.pool.allocate())
                self._keep_snapshot(hashes, table, length)

    def _is_due(self, hashes: BlockHashes, length: int) -> bool:
        return (
            self._caching
            and self._snapshots.is_due(hashes, length)
            and self.pool.find(hashes[length // BLOCK - 1]) is None
        )

    def _keep_snapshot(self, hashes: BlockHashes, table: Table, length: int) -> None:
        self.pool.publish(table.blocks[length - 1], hashes[length // BLOCK - 1], hashes.owner)
        if (common := self._snapshots.is_fork(hashes, length)) or length >= _LONG:
            self.pool.value(table.blocks[length - 1], COMMON if common else COSTLY)
        outdated = self._snapshots.outdated_by(hashes, length)
        if outdated and (block := self.pool.find(outdated)) is not None:
            self.pool.evict(block)
