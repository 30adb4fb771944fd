"""The names under which a sequence's blocks can be found again."""

import hashlib
from array import array
from collections.abc import Iterable

from chairlift.config import BLOCK
from chairlift.pictures.tile import Tile

_ORIGIN = bytes(32)


class BlockHashes:
    """`tokens` is the sequence's own list, which grows. A cache knows a sequence by its hashes."""

    def __init__(
        self,
        tokens: list[int],
        namespace: bytes = b"",
        owner: bytes = b"",
        tiles: Iterable[Tile] = (),
    ) -> None:
        """Sequences in different namespaces share nothing. Blocks count against their `owner`."""
        self.tokens, self.namespace, self.owner = tokens, namespace, owner
        self._digests = [hashlib.sha256(namespace).digest() if namespace else _ORIGIN]
        self._pictures: dict[int, bytes] = {}  # every picture has the same tokens
        for tile in tiles:
            block, offset = divmod(tile.start, BLOCK)
            self._pictures[block] = self._pictures.get(block, b"") + bytes([offset]) + tile.digest

    def learn_from(self, parent: "BlockHashes") -> None:
        """Saves hashing the same tokens again."""
        self._digests = parent._digests[:]

    def __getitem__(self, block: int) -> bytes:
        """SHA-256 of all tokens and tiles up to its end, so nobody can contrive a collision."""
        while (known := len(self._digests) - 1) <= block:
            content = array("i", self.tokens[known * BLOCK : (known + 1) * BLOCK]).tobytes()
            content += self._pictures.get(known, b"")
            self._digests.append(hashlib.sha256(self._digests[-1] + content).digest())
        return self._digests[block + 1]
