"""When a request may start, and who moves in the next step."""

from chairlift.config import POLICY_NAMES
from chairlift.scheduling.sequence import Sequence

SHORT_PROMPT = 256  # lengths count in these units, so that short prompts keep their order

Chosen = tuple[list[Sequence], list[Sequence]]  # those that decode, and those that prefill


class Policy:
    """By default, sequences start in order of arrival, and all of them run in every step.

    A subclass changes any of the three methods. The sequences that it gets have five read-only
    fields: `prompt_length`, `max_tokens`, `generated`, `pending` and `decoding`.
    """

    def rank(self, sequence: Sequence) -> float:
        """Asked once, as it arrives. The lowest starts first, and equals keep their order."""
        return 0

    def admits(self, running: list[Sequence], slots: int, started: int) -> bool:
        """Whether one more may start, when `started` of those that run have just done so."""
        return len(running) < slots

    def choose(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        """Which of those that are ready move in this step. Prompts are served in this order."""
        return decoding, prefilling


class Continuous(Policy):
    """Refills a slot as soon as it is free, and lets short prompts pass long ones."""

    def __init__(self) -> None:
        self._short_first = False

    def rank(self, sequence: Sequence) -> float:
        """Later arrivals pass a prompt until twice its length has been computed."""
        length = sequence.prompt_work - sequence.prompt_work % SHORT_PROMPT
        return sequence.added_at + 2 * length

    def choose(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        """A long prompt whose turn has come still leaves every other step to short ones."""
        self._short_first = not self._short_first
        if self._short_first:
            prefilling = sorted(prefilling, key=lambda s: (s.priority, _is_long(s)))
        return decoding, prefilling


def _is_long(sequence: Sequence) -> bool:
    if sequence.tiles and sequence.cached < sequence.tiles[-1].start:  # the tower has work to do
        return True
    return len(sequence.tokens) - sequence.cached >= SHORT_PROMPT


class Static(Policy):
    """Starts a group together, and admits nobody until the last of them has ended."""

    def admits(self, running: list[Sequence], slots: int, started: int) -> bool:
        return started == len(running) < slots

    def choose(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        return ([], prefilling) if prefilling else (decoding, [])


class Interleaved(Policy):
    """The textbook loop: a chunk of one prompt, then a token for every slot, in separate steps.

    That one prompt needs no slot until it is ready to decode.
    """

    def __init__(self) -> None:
        self._just_prefilled = False

    def admits(self, running: list[Sequence], slots: int, started: int) -> bool:
        return len(running) <= slots and all(sequence.decoding for sequence in running)

    def choose(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        self._just_prefilled = bool(prefilling) and not (decoding and self._just_prefilled)
        return ([], prefilling[:1]) if self._just_prefilled else (decoding, [])


POLICIES = dict(zip(POLICY_NAMES, (Continuous, Interleaved, Static), strict=True))
