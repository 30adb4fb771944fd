"""Who holds each block, and which blocks can be found again by what they hold."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import count

# What an idle block is worth. It is kept for as long as if so many more had been released first.
ORDINARY, COSTLY, COMMON = 0, 2**13, 2**15


class Budget:
    """The bytes that several pools share. A block that one has no use for gives up its memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.available = capacity  # what nobody holds, cached or not
        self.unbacked = capacity  # what no block occupies
        self.pools: list[BlockPool] = []
        self.discards: list[tuple[int, int]] = []  # pools and blocks, until a backend is told
        self.clock = count()

    def reclaim(self) -> None:
        """A step towards more room: discards a free block, or else frees the oldest cached one."""
        for index, pool in enumerate(self.pools):
            if (block := pool.discard()) is not None:
                self.discards.append((index, block))
                return
        idle = ((oldest, pool) for pool in self.pools if (oldest := pool.oldest()))
        (_, block), pool = min(idle, key=lambda pair: pair[0])
        pool.evict(block)


class BlockPool:
    def __init__(self, budget: Budget, block_bytes: int = 1, idle_limit: int = 0) -> None:
        budget.pools.append(self)
        self.block_bytes = block_bytes
        # Cached and unheld blocks, by their worth, and then oldest first with their times.
        self._idle: dict[int, OrderedDict[int, int]] = defaultdict(OrderedDict)
        self._worth: dict[int, int] = {}
        self._hit: set[int] = set()
        self._budget = budget
        self._idle_limit = idle_limit
        self._holders: dict[int, int] = {}
        self._freed: list[int] = []
        self._discarded: list[int] = []  # these take no memory, and nor do those never used
        self._unused = count()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self._budget.available // self.block_bytes

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def allocate(self) -> int:
        budget = self._budget
        while not self._freed and budget.unbacked < self.block_bytes:
            budget.reclaim()
        if self._freed:
            block = self._freed.pop()
        else:
            block = self._discarded.pop() if self._discarded else next(self._unused)
            budget.unbacked -= self.block_bytes
        self.share(block)
        return block

    def share(self, block: int) -> None:
        if not (holders := self.holders(block)):
            self._idle[self._worth.get(block, ORDINARY)].pop(block, None)
            self._budget.available -= self.block_bytes
        self._holders[block] = holders + 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            self._budget.available += self.block_bytes
            if block in self._digest_of:
                worth = self._worth.get(block, ORDINARY)
                self._idle[worth][block] = next(self._budget.clock) + worth
            else:
                self._freed.append(block)
        while sum(map(len, self._idle.values())) > self._idle_limit and (oldest := self.oldest()):
            self.evict(oldest[1])

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def is_published(self, block: int) -> bool:
        return block in self._digest_of

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def value(self, block: int, worth: int) -> None:
        """For a published block that is held now."""
        self._worth[block] = worth

    def count_hit(self, block: int) -> None:
        """One hit is a conversation's next turn. Two are a prefix that many have."""
        if block in self._hit:
            self.value(block, COMMON)
        self._hit.add(block)

    def oldest(self) -> tuple[int, int] | None:
        """The time and the number of the idle block that is next to go."""
        firsts = (next(iter(idle.items())) for idle in self._idle.values() if idle)
        return min(((time, block) for block, time in firsts), default=None)

    def evict(self, block: int) -> None:
        """Unless somebody holds it."""
        if self._idle[self._worth.get(block, ORDINARY)].pop(block, None) is not None:
            del self._block_of[self._digest_of.pop(block)]
            self._worth.pop(block, None)
            self._hit.discard(block)
            self._freed.append(block)

    def discard(self) -> int | None:
        if not self._freed:
            return None
        self._discarded.append(block := self._freed.pop())
        self._budget.unbacked += self.block_bytes
        return block
