"""What the scheduler needs of whoever makes the masks of guided sequences."""

from collections.abc import Mapping

from chairlift.scheduling.sequence import Sequence

Drafts = Mapping[Sequence, list[int]]


class Masks:
    """Makes them on the spot. A real engine has a kind that leaves the slow ones for later."""

    def make(self, drafts: Drafts, idle: bool = False) -> None:
        """Each sequence is then `late`, or has `masks` for its next token and perhaps its draft.

        With `idle`, the step has nothing else to do.
        """
        for sequence, draft in drafts.items():
            if draft or sequence.late:
                fill(sequence, draft)

    def hogs(self, sequence: Sequence) -> bool:
        """Whether its masks keep it from using its slot."""
        return False

    def bills(self) -> list[tuple[Sequence, float]]:
        """The seconds that were spent beside the steps since this was last asked."""
        return []

    def forget(self, request_id: int) -> None:
        """The request has ended."""

    def close(self) -> None:
        """No more will be asked for."""


def fill(sequence: Sequence, draft: list[int]) -> None:
    assert sequence.guide
    try:
        sequence.masks = sequence.guide.masks(sequence.tokens, draft)
    except Exception as error:
        sequence.fault, sequence.masks = error, [b""]  # what it samples next is thrown away
    sequence.masked = len(sequence.tokens)  # last, since another thread may be watching
