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


class _Idle:
    """One owner's cached blocks that nobody holds."""

    def __init__(self) -> None:
        # By their worth, and then oldest first with their times.
        self.by_worth: dict[int, OrderedDict[int, int]] = defaultdict(OrderedDict)

    def __len__(self) -> int:
        return sum(map(len, self.by_worth.values()))

    def oldest(self) -> tuple[int, int]:
        firsts = (next(iter(blocks.items())) for blocks in self.by_worth.values() if blocks)
        return min((time, block) for block, time in firsts)


class BlockPool:
    """Each owner may keep `idle_limit` blocks.

    Under one limit for all, a client could tell the length of another's prompt from how much of
    its own cache that had pushed out.
    """

    def __init__(self, budget: Budget, block_bytes: int = 1, idle_limit: int = 0) -> None:
        budget.pools.append(self)
        self.block_bytes = block_bytes
        self._idle: dict[bytes, _Idle] = defaultdict(_Idle)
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
        self._owner_of: dict[int, bytes] = {}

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
            self._leave_idle(block)
            self._budget.available -= self.block_bytes
        self._holders[block] = holders + 1

    def release(self, blocks: Iterable[int]) -> None:
        owners = set()
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            self._budget.available += self.block_bytes
            if block in self._digest_of:
                owner, worth = self._owner_of[block], self._worth.get(block, ORDINARY)
                self._idle[owner].by_worth[worth][block] = next(self._budget.clock) + worth
                owners.add(owner)
            else:
                self._freed.append(block)
        for owner in sorted(owners):
            while len(idle := self._idle[owner]) > self._idle_limit:
                self.evict(idle.oldest()[1])

    def publish(self, block: int, digest: bytes, owner: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest
            self._owner_of[block] = owner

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
        return min((idle.oldest() for idle in self._idle.values() if idle), default=None)

    def evict(self, block: int) -> None:
        """Unless somebody holds it."""
        if self._leave_idle(block):
            del self._block_of[self._digest_of.pop(block)], self._owner_of[block]
            self._worth.pop(block, None)
            self._hit.discard(block)
            self._freed.append(block)

    def discard(self) -> int | None:
        if not self._freed:
            return None
        self._discarded.append(block := self._freed.pop())
        self._budget.unbacked += self.block_bytes
        return block

    def _leave_idle(self, block: int) -> bool:
        """Whether it was idle."""
        if block not in self._owner_of:
            return False
        blocks = self._idle[self._owner_of[block]].by_worth[self._worth.get(block, ORDINARY)]
        return blocks.pop(block, None) is not None
