"""Guesses a sequence's next tokens from where its latest ones stood before."""

from collections.abc import Iterator

# The chance that a match of 1, 2, ... tokens goes on, until a sequence shows otherwise.
_PRIOR = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8)
_LEARNING_RATE = 0.15


class Lookup:
    """Checks its guess against every new token, so it learns whether or not guesses are run."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = "".join(map(_letter, tokens))  # str.rfind searches at C speed
        self._chances = list(_PRIOR)
        self._source = self._matched = 0
        self._search()

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Each next token, with the chance that it is right if those before it were."""
        for token in self._tokens[len(self._text) :]:
            self._learn(token)
        period = len(self._tokens) - self._source
        for ahead in range(len(self._tokens) if self._matched else 0):
            yield self._tokens[self._source + ahead % period], self._chances[self._grade(ahead)]

    def _grade(self, ahead: int = 0) -> int:
        return min(self._matched + ahead, len(_PRIOR)) - 1

    def _learn(self, token: int) -> None:
        self._text += _letter(token)
        right = bool(self._matched) and self._tokens[self._source] == token
        if self._matched:
            self._chances[self._grade()] += _LEARNING_RATE * (right - self._chances[self._grade()])
        if right:
            self._source += 1
            self._matched += 1
        else:
            self._search()

    def _search(self) -> None:
        self._matched = 0
        for length in range(1, len(_PRIOR) + 1):
            if (found := self._text.rfind(self._text[-length:], 0, len(self._text) - 1)) < 0:
                break
            self._source, self._matched = found + length, length


def _letter(token: int) -> str:
    return chr(token % 0x110000)
