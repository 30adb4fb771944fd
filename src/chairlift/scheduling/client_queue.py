"""One client's requests, in order of priority."""

from bisect import bisect_left, bisect_right, insort
from operator import attrgetter

from chairlift.scheduling.preemption import Preemptor
from chairlift.scheduling.sequence import Sequence

FIRST, LAST = -(2**64), 2**64  # effective priorities beyond any that a request can have
_SPACING = 4  # for each token of a prompt that is raised, this many go by priority

_rank = attrgetter("rank")
_priority = attrgetter("rank.effective_priority")


class ClientQueue:
    def __init__(self, weight: float, spent: float, preemptor: Preemptor) -> None:
        self.waiting: list[Sequence] = []  # both in order of rank
        self.running: list[Sequence] = []
        self.weight = weight
        self.spent = spent  # the machine's seconds that it has had, divided by its weight
        self.starts_at_once = False  # it is within its share, and had no queue
        self._preemptor = preemptor
        self._victims: list[Sequence] | None = None  # sorted once in a step, if at all
        self._next_raise = 0

    def peek(self) -> Sequence | None:
        return self.waiting[0] if self.waiting else None

    def victim(self, newcomer: Sequence) -> Sequence | None:
        """A less urgent one of its own. Having waited long is no reason to displace anybody."""
        priority = max(_priority(newcomer), newcomer.priority)
        if self._victims is None and self.running and _priority(self.running[-1]) > priority:
            self._victims = self._preemptor.victims(self.running)
        if self._victims and _priority(self._victims[-1]) > priority:
            return self._victims.pop()
        return None

    def forget_victims(self) -> None:
        self._victims = None

    def overdue(self, work: int, patience: int) -> Sequence | None:
        """The oldest request that more urgent ones have passed for so long, to go to the front.

        Only one goes at a time. If all did, a deep queue would leave priority with no meaning.
        """
        prompts = [sequence for sequence in self.running if not sequence.decoding]
        next_up = min(map(_priority, self.waiting[:1] + prompts), default=FIRST)
        if next_up == FIRST or work < self._next_raise:
            return None
        served = max([next_up, *(_priority(s) for s in self.running if s.decoding)])
        passed = self.waiting[bisect_right(self.waiting, served, key=_priority) :]
        passed += [sequence for sequence in prompts if _priority(sequence) > served]
        oldest = min(passed, key=attrgetter("rank.serial"), default=None)
        if oldest is None or work < oldest.added_at + patience:
            return None
        self._next_raise = work + _SPACING * oldest.pending
        return oldest


def insert_ranked(ranked: list[Sequence], sequence: Sequence) -> None:
    insort(ranked, sequence, key=_rank)


def remove_ranked(ranked: list[Sequence], sequence: Sequence) -> None:
    del ranked[bisect_left(ranked, sequence.rank, key=_rank)]
