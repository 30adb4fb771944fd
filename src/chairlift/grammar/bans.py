"""Tokens that may not come next: an end before `min_tokens`, and the last token of a bad word."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from chairlift.scheduling.sequence import Guide


@dataclass(slots=True)
class BadWords:
    """A trie that is read backwards from the latest token, so that most steps look at one node."""

    banned: list[int] = field(default_factory=list)
    earlier: dict[int, "BadWords"] = field(default_factory=dict)

    @classmethod
    def of(cls, runs: Iterable[Sequence[int]]) -> "BadWords":
        """Each word is a run of tokens."""
        root = cls()
        for tokens in runs:
            node = root
            for token in reversed(tokens[:-1]):
                node = node.earlier.setdefault(token, cls())
            node.banned += tokens[-1:]
        return root

    def after(self, tokens: Sequence[int], start: int) -> list[int]:
        """What would complete a word that began at `start` or later."""
        node, banned = self, self.banned
        for index in range(len(tokens) - 1, start - 1, -1):
            if tokens[index] not in node.earlier:
                break
            node = node.earlier[tokens[index]]
            banned = banned + node.banned
        return banned


@dataclass(eq=False)
class Bans:
    """A guide that narrows another, if there is one. A constraint that can only end does end."""

    inner: Guide | None
    vocabulary: int
    prompt_length: int
    words: BadWords
    ends: Collection[int]
    min_tokens: int
    _cornered: bool = field(default=False, init=False)  # bad words have emptied a mask

    @property
    def grammar(self) -> object:
        return self.inner.grammar if self.inner else None

    @property
    def failure(self) -> str:
        if self.inner and self.inner.failure:
            return self.inner.failure
        return "bad_words forbids all that could come next" if self._cornered else ""

    def forced(self, tokens: list[int]) -> list[int]:
        return self.inner.forced(tokens) if self.inner else []

    def masks(self, tokens: list[int], draft: list[int]) -> list[bytes]:
        masks = self.inner.masks(tokens, draft) if self.inner else [b""] * (1 + len(draft))
        for row, mask in enumerate(masks):
            said = tokens + draft[:row] if row else tokens
            if banned := self.words.after(said, self.prompt_length):
                mask = self._without(mask, banned)
                self._cornered |= _empty(mask)
            if len(said) - self.prompt_length < self.min_tokens:
                endless = self._without(mask, self.ends)
                mask = mask if _empty(endless) else endless
            masks[row] = mask
        return masks

    def _without(self, mask: bytes, tokens: Collection[int]) -> bytes:
        bits = np.frombuffer(mask or self._everything(), np.uint8).copy()
        ids = np.fromiter(tokens, np.intp, len(tokens))
        np.bitwise_and.at(bits, ids // 8, ~(1 << ids % 8).astype(np.uint8))
        return bits.tobytes()

    def _everything(self) -> bytes:
        return b"\xff" * (self.vocabulary // 8) + bytes([(1 << self.vocabulary % 8) - 1])


def _empty(mask: bytes) -> bool:
    return mask == bytes(len(mask))
