"""What every kind of cache does with one group's blocks. Lengths are in tokens."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from chairlift.cache.hashes import BlockHashes
from chairlift.cache.pool import BlockPool
from chairlift.config import BLOCK


@dataclass(slots=True)
class Table:
    blocks: dict[int, int] = field(default_factory=dict)  # by index, with gaps where it has none
    blank: list[int] = field(default_factory=list)  # held for the coming step
    edits: dict[int, int] = field(default_factory=dict)  # that the backend has yet to hear of
    computed: int = 0
    room: int = 0  # of KV: a length up to which it is known to lack no block
    published: int = 0  # the index from which blocks have not been offered to others

    def put(self, index: int, block: int) -> None:
        self.blocks[index] = self.edits[index] = block


NO_TABLE = Table()


class Kind(ABC):
    span: int  # tokens for each index of a table

    def __init__(self, pool: BlockPool, caching: bool) -> None:
        self.pool = pool
        self.tables: dict[BlockHashes, Table] = defaultdict(Table)
        self._caching = caching

    @abstractmethod
    def needs(self, length: int) -> range:
        """The indices that a sequence goes on from, once it has computed so many tokens."""

    @abstractmethod
    def hit(self, hashes: BlockHashes, limit: int, stored: Container[bytes] = ()) -> int:
        """The longest length up to `limit` whose needs are all there; at least its own."""

    @abstractmethod
    def wanted(self, computed: int, length: int, guesses: int) -> int:
        """The most blocks that it holds at one time, on its way from `computed` to `length`."""

    @abstractmethod
    def missing(self, hashes: BlockHashes, length: int, guesses: int) -> int:
        """How many of those it lacks."""

    @abstractmethod
    def grow(self, hashes: BlockHashes, length: int, guesses: int) -> None: ...

    @abstractmethod
    def publish(self, hashes: BlockHashes, start: int, known: int, end: int) -> None: ...

    @abstractmethod
    def commit(self, hashes: BlockHashes, length: int) -> None: ...

    def table(self, hashes: BlockHashes) -> Table:
        """For reading only, since it may be nobody's."""
        return self.tables.get(hashes, NO_TABLE)

    def find(self, hashes: BlockHashes, index: int, length: int) -> int | None:
        """A block with all that this index stands for, if that ends by `length`."""
        table, end = self.table(hashes), (index + 1) * self.span
        if end <= table.computed and index in table.blocks:
            return table.blocks[index]
        if self._caching and end % BLOCK == 0 and end <= length:
            return self.pool.find(self.key(hashes, index))
        return None

    def key(self, hashes: BlockHashes, index: int) -> bytes:
        """Of an index that ends where a block does."""
        return hashes[(index + 1) * self.span // BLOCK - 1]

    def has(self, hashes: BlockHashes, index: int, length: int, stored: Container[bytes]) -> bool:
        return self.find(hashes, index, length) is not None or self.key(hashes, index) in stored

    def missing_from(self, hashes: BlockHashes, start: int, length: int) -> int:
        """What it lacks if it skips to `start`: blocks that others hold cost nothing."""
        found = (self.find(hashes, index, start) for index in self.needs(start))
        held = {block for block in found if block is not None and self.pool.holders(block)}
        held.update(self.table(hashes).blank, self.alone(hashes).values())
        return max(self.wanted(start, length, 0) - len(held), 0)

    def skip_to(self, hashes: BlockHashes, length: int) -> None:
        """Takes whatever is cached of what it then needs, and lets go of all before that."""
        table, needs = self.tables[hashes], self.needs(length)
        dropped = [table.blocks.pop(index) for index in [*table.blocks] if index < needs.start]
        for index in needs:
            held, block = table.blocks.get(index), self.find(hashes, index, length)
            if block is not None and block != held:
                self.pool.share(block)
                if needs.start:  # this will soon be let go, and all KV before it is no use alone
                    self.pool.count_hit(block)
                table.put(index, block)
                dropped += [] if held is None else [held]
        self.pool.release(dropped)
        table.computed, table.published = length, max(table.published, needs.start)

    def alone(self, hashes: BlockHashes) -> dict[int, int]:
        """The part of its table that nobody else holds."""
        holders = self.pool.holders
        return {i: block for i, block in self.table(hashes).blocks.items() if holders(block) == 1}

    def release(self, hashes: BlockHashes) -> None:
        if table := self.tables.pop(hashes, None):
            last_first = sorted(table.blocks, reverse=True)  # a tail is no use without its head
            self.pool.release([*map(table.blocks.__getitem__, last_first), *table.blank])
