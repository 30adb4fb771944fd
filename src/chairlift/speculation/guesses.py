"""What every source of guesses has in common."""

from chairlift.scheduling.sequence import Sequence
from chairlift.speculation.ngram import NgramProposer

MAX_DRAFT = 16
_CAUTION = 1.15  # a guess has to pay this much more than it costs, since its chance is an estimate

DraftToken = tuple[int, float]  # a token, and the chance that it is right if those before it were
Guesses = list[DraftToken] | NgramProposer  # at one sequence's next tokens


def break_even(more_seconds: float, tokens: float, seconds: float) -> float:
    """The tokens that `more_seconds` must bring, to raise a rate of `tokens` in `seconds`."""
    return _CAUTION * more_seconds * tokens / seconds


def most_guesses(sequence: Sequence) -> int:
    return min(MAX_DRAFT, sequence.limit - len(sequence.tokens) - 1)
