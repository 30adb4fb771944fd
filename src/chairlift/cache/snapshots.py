"""Where a recurrent state is worth keeping. It can weigh as much as thousands of tokens' KV."""

from collections import OrderedDict
from itertools import zip_longest

from chairlift.cache.hashes import BlockHashes
from chairlift.config import BLOCK

_HEADER = 16  # tokens at a prompt's end that the next turn may lack, such as an empty <think> block
_ANSWER_SPACING = 4 * BLOCK
_REMEMBERED = 2**15  # blocks of recent prompts


class Snapshots:
    """Due near a prompt's end, where prompts part, at every `spacing`, and near an answer's end."""

    def __init__(self, spacing: int) -> None:
        self._spacing = spacing
        self._prompt_lengths: dict[BlockHashes, int] = {}
        self._following: OrderedDict[bytes, bytes | None] = OrderedDict()  # after each key
        self._forks: set[bytes] = set()  # those of them after which two prompts did not go on alike

    def follow(self, hashes: BlockHashes) -> None:
        if hashes in self._prompt_lengths:
            return
        self._prompt_lengths[hashes] = len(hashes.tokens)
        chain = [hashes[index] for index in range((len(hashes.tokens) - 1) // BLOCK)]
        for key, following in zip_longest(chain, chain[1:]):
            if key in self._following and (self._following.pop(key) != following or not following):
                self._forks.add(key)
            self._following[key] = following
        while len(self._following) > _REMEMBERED:
            self._forks.discard(self._following.popitem(last=False)[0])

    def forget(self, hashes: BlockHashes) -> None:
        self._prompt_lengths.pop(hashes, None)

    def is_due(self, hashes: BlockHashes, length: int) -> bool:
        """`length` is a whole number of blocks."""
        return self._lasts(hashes, length) or (
            length > self._prompt_lengths[hashes] and length % _ANSWER_SPACING == 0
        )

    def is_fork(self, hashes: BlockHashes, length: int) -> bool:
        return bool(self._forks) and hashes[length // BLOCK - 1] in self._forks

    def outdated_by(self, hashes: BlockHashes, length: int) -> bytes | None:
        """Nobody knows where an answer will end, so each of its snapshots replaces the last."""
        earlier = length - _ANSWER_SPACING
        if earlier <= self._prompt_lengths[hashes] or self._lasts(hashes, earlier):
            return None
        return hashes[earlier // BLOCK - 1]

    def _lasts(self, hashes: BlockHashes, length: int) -> bool:
        return (
            0 <= self._prompt_lengths[hashes] - _HEADER - length < BLOCK
            or length % self._spacing == 0
            or self.is_fork(hashes, length)
        )
