"""Who holds each block, and which blocks can be found again by what they hold."""

from collections import OrderedDict
from collections.abc import Iterable

from chairlift.config import BLOCK


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class BlockPool:
    def __init__(self, size: int, idle_limit: int = 0) -> None:
        self.size = size
        self._idle_limit = idle_limit
        self._holders: dict[int, int] = {}
        self._touched = 0  # blocks from here on have never been used, so they take no memory
        self._freed: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def allocate(self) -> int:
        if not self._freed and self._touched < self.size:
            self._freed.append(self._touched)
            self._touched += 1
        elif not self._freed:
            self._evict()
        block = self._freed.pop()
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] = self.holders(block) + 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._digest_of:
                self._idle[block] = None
            else:
                self._freed.append(block)
        while len(self._idle) > self._idle_limit:
            self._evict()

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._digest_of.pop(block)]
        self._freed.append(block)
