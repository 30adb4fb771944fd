"""Waiting raises a request's rank, so that no priority starves."""

from collections.abc import Iterator

from chairlift.scheduling.sequence import FIRST, Sequence
from chairlift.scheduling.shares import Shares

PATIENCE = 2048  # tokens computed
_SPACING = 4  # for each token of a prompt that is raised, this many go by priority


class Aging:
    """One request of each client is raised at a time.

    If all that had waited long were, a deep queue would leave priority with no meaning.
    """

    def __init__(self, shares: Shares) -> None:
        self.due = PATIENCE
        self._shares = shares

    def overdue(self, work: int, running: list[Sequence]) -> Iterator[Sequence]:
        self.due = work + PATIENCE
        for account, own in self._shares.grouped(running).items():
            queued = [*account.waiting, *(s for s in own if not s.decoding)]
            if not queued or (next_up := min(s.urgency for s in queued)) == FIRST:
                continue
            served = max([next_up, *(s.urgency for s in own if s.decoding)])
            passed = (s for s in queued if s.urgency > served and s.added_at + PATIENCE <= work)
            if work >= account.raise_at and (oldest := min(passed, key=_age, default=None)):
                account.raise_at = work + _SPACING * oldest.pending
                yield oldest


def _age(sequence: Sequence) -> int:
    return sequence.serial
