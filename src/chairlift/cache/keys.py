"""The names under which a sequence's blocks can be found again."""

import hashlib
from array import array

from chairlift.config import BLOCK


class Keys:
    """`tokens` is the sequence's own list, which grows. A cache knows a sequence by its keys."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._digests: list[bytes] = []

    def __getitem__(self, block: int) -> bytes:
        """SHA-256 over all tokens up to the block's end, so nobody can contrive a collision."""
        while (known := len(self._digests)) <= block:
            content = array("i", self.tokens[known * BLOCK : (known + 1) * BLOCK]).tobytes()
            self._digests.append(hashlib.sha256(b"".join([*self._digests[-1:], content])).digest())
        return self._digests[block]
