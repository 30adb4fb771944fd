"""The one place that says who goes next: who starts, who makes way, and who is served first.

Priority decides among one client's requests, and fair shares decide between clients.
"""

from itertools import accumulate, count

from chairlift.scheduling.client_queue import FIRST, LAST, ClientQueue, insert_ranked, remove_ranked
from chairlift.scheduling.fair_budget import FairBudget
from chairlift.scheduling.fair_slots import FairSlots
from chairlift.scheduling.pacing import THROUGHPUT_BUDGET, Pacer
from chairlift.scheduling.plan import Plan
from chairlift.scheduling.policies import Chosen, Policy
from chairlift.scheduling.preemption import Preemptor
from chairlift.scheduling.sequence import Rank, Sequence
from chairlift.scheduling.shares import Shares

_BULK = 16  # a request with more choices makes way for its client's smaller ones
_PATIENCE = 8  # full steps of prefill, after which a request that is passed over moves to the front


class RequestQueue:
    """Holds every sequence from its arrival to its end."""

    def __init__(self, policy: Policy, pacer: Pacer, preemptor: Preemptor, displaces: bool) -> None:
        self.running: list[Sequence] = []  # in order of rank
        self.waiting: set[Sequence] = set()  # their clients keep them in order
        self.work = 0  # tokens computed so far: the clock by which requests age
        self.shares = Shares(pacer.cost, preemptor)
        self.clients = self.shares.clients
        self._policy, self._pacer, self._preemptor = policy, pacer, preemptor
        self._displaces = displaces
        self._serials = count()
        self._aged_at = 0
        self._fair_budget = FairBudget(self.shares, pacer)
        self._fair_slots: FairSlots | None = None  # these two last for one step
        self._memory_victims: list[Sequence] = []

    def peek(self) -> Sequence | None:
        """Who is next to start."""
        return self._line().peek()

    def victim(self, newcomer: Sequence) -> Sequence | None:
        """Who has to make way for it, if anybody."""
        return self._line().victim(newcomer)

    def memory_victim(self) -> Sequence:
        """Who gives up memory when it runs out: one of the client that holds most for its weight.

        It is never the first in rank, so somebody always gets to the end.
        """
        if not self._memory_victims:
            held: dict[Sequence, float] = {}
            candidates = self._preemptor.victims(self.running[1:])
            for client, sequences in self.shares.by_client(candidates).items():
                totals = accumulate(len(s.tokens) / client.weight for s in sequences)
                held.update(zip(sequences, totals, strict=True))
            self._memory_victims = sorted(held, key=held.__getitem__)
        return self._memory_victims.pop()

    def order(self, ready: list[Sequence]) -> Chosen:
        """Who decodes in this step, and in what order the prompts get the rest of it."""
        decoding, prefilling = [], []
        for sequence in ready:
            if not sequence.decoding:
                prefilling.append(sequence)
            elif sequence.slot is not None:
                decoding.append(sequence)
        chosen = self._policy.choose(decoding, prefilling)
        return self._fair_budget.divide(*chosen) if self.shares.contested else chosen

    def charge(self, plan: Plan, seconds: float) -> None:
        """Counts a finished step against its clients' shares."""
        self.work += plan.shape.rows
        self.shares.charge(plan.chunks, seconds)

    def charge_tower(self, sequence: Sequence, seconds: float) -> None:
        self.work += self._pacer.cost.rows_in(seconds)
        self.shares.charge_alone(sequence, seconds)

    def begin_step(self) -> None:
        """Forgets the last step's victims, and now and then raises those that have waited long."""
        self._fair_slots, self._memory_victims = None, []
        for client in self.clients.values():
            client.forget_victims()
        patience = _PATIENCE * max(self._pacer.budget, THROUGHPUT_BUDGET)
        if self.work >= self._aged_at + patience:
            self._aged_at = self.work
            for client in self.clients.values():
                if overdue := client.overdue(self.work, patience):
                    self._rerank(overdue, FIRST)

    def mark_slow(self, sequence: Sequence, slow: bool) -> None:
        """While its masks keep it from using its slot, any other of its client's may have that."""
        if sequence.rank.effective_priority != FIRST:
            self._rerank(sequence, LAST if slow else sequence.priority)

    def add(self, sequence: Sequence, by_policy: float, choices: int) -> None:
        priority = sequence.params.priority
        if choices > _BULK:
            priority += 1
        sequence.rank = Rank(priority, by_policy, next(self._serials), priority)
        self.shares.join(sequence.client)
        self._enter(sequence, running=False)

    def start(self, sequence: Sequence) -> None:
        self._leave(sequence)
        self._enter(sequence, running=True)
        self.shares.of(sequence).starts_at_once = False
        if self._fair_slots:
            self._fair_slots.started(sequence)

    def requeue(self, sequence: Sequence) -> None:
        self._leave(sequence)
        self._enter(sequence, running=False)

    def remove(self, sequence: Sequence) -> None:
        client = self.shares.of(sequence)
        if sequence in self.waiting:
            client.starts_at_once = False
        self._leave(sequence)
        if not client.waiting and not client.running:
            self.shares.leave(sequence.client)

    def _line(self) -> ClientQueue | FairSlots:
        if not self.shares.contested:
            return next(iter(self.clients.values()))
        if self._fair_slots is None:
            self._fair_slots = FairSlots(
                self.shares, self._preemptor, self._pacer, lazy=self._displaces
            )
        return self._fair_slots

    def _rerank(self, sequence: Sequence, effective_priority: int) -> None:
        if effective_priority != sequence.rank.effective_priority:
            running = sequence not in self.waiting
            self._leave(sequence)
            sequence.rank = sequence.rank._replace(effective_priority=effective_priority)
            self._enter(sequence, running)

    def _enter(self, sequence: Sequence, running: bool) -> None:
        client = self.shares.of(sequence)
        if running:
            insert_ranked(self.running, sequence)
            insert_ranked(client.running, sequence)
        else:
            self.waiting.add(sequence)
            insert_ranked(client.waiting, sequence)

    def _leave(self, sequence: Sequence) -> None:
        client = self.shares.of(sequence)
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            remove_ranked(client.waiting, sequence)
        else:
            remove_ranked(self.running, sequence)
            remove_ranked(client.running, sequence)
