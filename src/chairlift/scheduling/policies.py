"""When a request may start, and who moves in the next step."""

from chairlift.scheduling.sequence import Sequence

SHORT_PROMPT = 256  # lengths count in these units, so that short prompts keep their order

Chosen = tuple[list[Sequence], list[Sequence]]  # those that decode, and those that prefill


class Continuous:
    """Refills a slot as soon as it is free, and mixes decodes and prefills in one step."""

    displaces = True  # whether an urgent request may take a less urgent one's place

    def __init__(self) -> None:
        self._reorders = False

    def delay(self, uncached: int) -> int:
        """A long prompt lets later ones by, until twice its length has been computed."""
        return 2 * (uncached - uncached % SHORT_PROMPT)

    def admits(self, running: list[Sequence], slots: int, newcomers: int) -> bool:
        return len(running) < slots

    def choose(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        """A long prompt whose turn has come still leaves every other step to short ones."""
        self._reorders = not self._reorders
        return decoding, sorted(prefilling, key=_short_first) if self._reorders else prefilling


def _short_first(sequence: Sequence) -> tuple[int, bool]:
    return sequence.params.priority, len(sequence.tokens) - sequence.cached >= SHORT_PROMPT


class InOrder(Continuous):
    """Takes prompts in the order given, and lets each run to its end."""

    displaces = False

    def delay(self, uncached: int) -> int:
        return 0


class Static(InOrder):
    """Starts a group together, and admits nobody until the last of them has ended."""

    def admits(self, running: list[Sequence], slots: int, newcomers: int) -> bool:
        return newcomers == len(running) < slots

    def choose(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        return ([], prefilling) if prefilling else (decoding, [])


class Interleaved(InOrder):
    """The textbook loop: a chunk of one prompt, then a token for every slot, in separate steps.

    That one prompt needs no slot until it is ready to decode.
    """

    def __init__(self) -> None:
        self._just_prefilled = False

    def admits(self, running: list[Sequence], slots: int, newcomers: int) -> bool:
        return len(running) <= slots and all(sequence.decoding for sequence in running)

    def choose(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        self._just_prefilled = bool(prefilling) and not (decoding and self._just_prefilled)
        return ([], prefilling[:1]) if self._just_prefilled else (decoding, [])


POLICIES = {"continuous": Continuous, "interleaved": Interleaved, "static": Static}
