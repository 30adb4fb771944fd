"""How often a draft model's guesses prove right, learned as they are checked."""

import math

_GRADES = 5  # of the draft's own confidence in a guess
_TYPICAL = 0.7
_LEARNING_RATE = 0.03
_RECOVERY = 0.003


class AcceptanceRate:
    def __init__(self) -> None:
        self.typical = _TYPICAL  # of a guess that is yet to be made
        self._chances = [0.4 + 0.5 * grade / (_GRADES - 1) for grade in range(_GRADES)]

    def chance(self, logprob: float) -> float:
        return self._chances[_grade(logprob)]

    def learn(self, logprob: float, right: bool) -> None:
        self._chances[_grade(logprob)] += _LEARNING_RATE * (right - self.chance(logprob))
        self.typical += _LEARNING_RATE * (right - self.typical)

    def recover(self) -> None:
        """A draft that has stopped paying is never checked, so only this gives it another try."""
        self.typical += _RECOVERY * max(_TYPICAL - self.typical, 0)


def _grade(logprob: float) -> int:
    return min(int(_GRADES * math.exp(logprob)), _GRADES - 1)
