"""One sequence's blocks, and its way into the prefix cache."""

import hashlib
from array import array

from chairlift.config import BLOCK
from chairlift.kv.pool import BlockPool


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class BlockTable:
    """`tokens` is the sequence's own list, which grows as it generates."""

    def __init__(self, pool: BlockPool, tokens: list[int], caching: bool) -> None:
        self.blocks: list[int] = []
        self._pool = pool
        self._tokens = tokens
        self._caching = caching
        self._digests: list[bytes] = []
        self._published = 0

    def shortfall(self, tokens: int) -> int:
        """How many more blocks it takes to hold this many tokens."""
        return max(blocks_for(tokens) - len(self.blocks), 0)

    def grow(self, tokens: int) -> None:
        self.blocks += [self._pool.allocate() for _ in range(self.shortfall(tokens))]

    def cached(self, start: int, limit: int) -> list[int]:
        """The cached blocks that run on from the one holding `start`, and end by `limit`."""
        found = []
        for index in range(start // BLOCK, limit // BLOCK if self._caching else 0):
            if (block := self._pool.find(self._digest(index))) is None:
                break
            found.append(block)
        return found

    def adopt(self, start: int, limit: int) -> int:
        """Takes those blocks in place of its own, and returns how many tokens then have KV."""
        if not (found := self.cached(start, limit)):
            return start
        first, last = start // BLOCK, start // BLOCK + len(found)
        for block in found:
            self._pool.share(block)
        self._pool.release(self.blocks[first:last])
        self.blocks[first:last] = found
        return last * BLOCK

    def publish(self, tokens: int) -> None:
        """Offers the full blocks among the first `tokens` tokens to other sequences."""
        while self._caching and self._published < tokens // BLOCK:
            self._pool.publish(self.blocks[self._published], self._digest(self._published))
            self._published += 1

    def release(self) -> None:
        self._pool.release(reversed(self.blocks))  # a tail is no use without its head
        self.blocks = []
        self._published = 0

    def _digest(self, index: int) -> bytes:
        """SHA-256 over all tokens up to the block's end, so nobody can contrive a collision."""
        while (known := len(self._digests)) <= index:
            content = array("i", self._tokens[known * BLOCK : (known + 1) * BLOCK]).tobytes()
            self._digests.append(hashlib.sha256(b"".join([*self._digests[-1:], content])).digest())
        return self._digests[index]
