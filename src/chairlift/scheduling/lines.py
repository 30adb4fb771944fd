"""Who starts next, and whose place it may take. A line lasts for one plan."""

import math
from typing import Protocol

from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.preemption import Preemptor
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shares import Account, Shares

_LOOK_AHEAD = 16  # tokens that a running sequence counts as having had already
_PAYBACK = 50  # a client is displaced only for a lead of this many times the cost, so 2% is lost


class Line(Protocol):
    open: bool  # whether its first may take a free slot

    def first(self) -> Sequence | None: ...

    def victim(self, sequence: Sequence) -> Sequence | None:
        """Who is to make way for `sequence`. The scheduler does preempt it."""

    def started(self, sequence: Sequence) -> None: ...


class ByPriority:
    """One client's requests. `spare` is how many may start without displacing one of its own."""

    def __init__(
        self,
        waiting: list[Sequence],
        running: list[Sequence],
        preemptor: Preemptor,
        spare: float = math.inf,
    ) -> None:
        self.open = spare > 0
        self._waiting, self._running, self._preemptor = waiting, running, preemptor
        self._spare = spare
        self._victims: list[Sequence] | None = None

    def first(self) -> Sequence | None:
        return self._waiting[0] if self._waiting else None

    def victim(self, sequence: Sequence) -> Sequence | None:
        urgency = max(sequence.urgency, sequence.params.priority)  # waiting long displaces nobody
        if self._victims is None and self._running and self._running[-1].urgency > urgency:
            self._victims = self._preemptor.victims(self._running)
        if not self._victims or self._victims[-1].urgency <= urgency:
            return None
        self._spare, self.open = self._spare + 1, True
        return self._victims.pop()

    def started(self, sequence: Sequence) -> None:
        self._spare -= 1
        self.open = self._spare > 0


class ByShare:
    """Several clients' requests: the one that has had least goes first.

    Each running sequence counts as time already had. Without that, whoever is a little behind
    would take every slot, and then be far ahead.
    """

    open = True

    def __init__(
        self,
        shares: Shares,
        running: list[Sequence],
        preemptor: Preemptor,
        pacer: Pacer,
        lazy: bool,
    ) -> None:
        """If it is `lazy`, no slot goes to a prompt that the step would have no room for."""
        self._shares, self._preemptor = shares, preemptor
        self._budget = pacer.budget if lazy else math.inf
        self._settled = shares.grouped(running)  # nobody is displaced in the plan that starts it
        for sequences in self._settled.values():
            sequences.sort(key=_dispensable)
        self._slots = {account: len(own) for account, own in self._settled.items()}
        self._prefilling = shares.grouped([s for s in running if not s.decoding and not s.late])
        lengths = [len(sequence.tokens) for sequence in running] or [1]
        step = pacer.cost.predict(pacer.cost.empty.plus_decodes(lengths))
        self._slot_price = _LOOK_AHEAD * step / len(lengths)

    def first(self) -> Sequence | None:
        wanting = (a for a in self._slots if a.waiting or self._has_enough(a))
        account = min(
            wanting, key=lambda a: (not a.starts_at_once, self._standing(a)), default=None
        )
        return None if account is None or self._has_enough(account) else account.waiting[0]

    def victim(self, sequence: Sequence) -> Sequence | None:
        own = self._shares.of(sequence)
        others = [account for account, some in self._settled.items() if some and account is not own]
        if own.starts_at_once:  # but a client that asks for no more than one slot keeps it
            others = [a for a in others if a.waiting or self._slots[a] > 1]
        if (other := max(others, key=self._standing, default=None)) is None:
            return None
        victim = self._settled[other][-1]
        lead = (self._standing(other, -1) - self._standing(own, +1)) * other.weight
        if not own.starts_at_once and (
            lead <= 0 or lead <= _PAYBACK * self._preemptor.price(victim)
        ):
            return None
        self._slots[other] -= 1
        return self._settled[other].pop()

    def started(self, sequence: Sequence) -> None:
        account = self._shares.of(sequence)
        self._slots[account] += 1
        if not sequence.decoding:
            self._prefilling[account].append(sequence)

    def _standing(self, account: Account, more: int = 0) -> float:
        return account.spent + (self._slots[account] + more) * self._slot_price / account.weight

    def _has_enough(self, account: Account) -> bool:
        """Whether the prompts that go before its next one fill a step."""
        rank = account.waiting[0].rank if account.waiting else (math.inf,)
        before = (s.pending for s in self._prefilling[account] if s.running and s.rank < rank)
        return sum(before) >= self._budget


def _dispensable(sequence: Sequence) -> tuple[int, bool, int]:
    """Last comes the least urgent, then one whose stream has not begun, then the cheapest."""
    return sequence.urgency, len(sequence.tokens) == sequence.prompt_length, -sequence.computed
