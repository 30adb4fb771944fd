"""Guesses a sequence's next tokens from where its latest ones stood before."""

# The chance that a match of 1, 2, ... tokens goes on, until a sequence shows otherwise.
_PRIOR = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8)
_LONGEST = len(_PRIOR)
_LEARNING_RATE = 0.15


class NgramProposer:
    """Checks its guess against what came next, so it learns whether or not guesses are run."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._text = _spelled(tokens)
        self._chances = list(_PRIOR)
        self._source = 0  # where the guesses are copied from
        self._matched = 0  # how many tokens before that are the same as the latest ones
        self._search()

    def __len__(self) -> int:
        """A match can be copied from without end, so this only has to be more than is asked for."""
        return len(self._text) if self._matched else 0

    def __getitem__(self, ahead: int) -> tuple[int, float]:
        """A token, and the chance that it is right if those before it were."""
        period = len(self._text) - self._source
        chance = self._chances[min(self._matched + ahead, _LONGEST) - 1]
        return self._tokens[self._source + ahead % period], chance

    def catch_up(self) -> None:
        """Follows its match through the new tokens, and looks for another if that has ended."""
        new = self._tokens[len(self._text) :]
        self._text += _spelled(new)
        for token in new:
            if not self._matched:
                break
            right = self._tokens[self._source] == token
            grade = min(self._matched, _LONGEST) - 1
            self._chances[grade] += _LEARNING_RATE * (right - self._chances[grade])
            self._source += 1
            self._matched = self._matched + 1 if right else 0
        if new and not self._matched:
            self._search()

    def _search(self) -> None:
        """Finds the longest match, and of those the latest. It ends no later than a shorter one."""
        text, end, matched = self._text, len(self._text) - 1, 0
        while matched < _LONGEST and (found := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
            matched += 1
            end = found + matched
        self._source, self._matched = end, matched


def _spelled(tokens: list[int]) -> str:
    """A letter for each, since `str.rfind` searches at C's speed."""
    return "".join([chr(token % 0x110000) for token in tokens])
