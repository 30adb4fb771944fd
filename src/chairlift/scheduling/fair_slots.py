"""Which of several clients gets the next slot, and which gives one up."""

import math
from collections import Counter

from chairlift.scheduling.client_queue import ClientQueue
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.preemption import Preemptor
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shares import Shares

_LOOK_AHEAD = 16  # tokens that a running sequence counts as having had already
_PAYBACK = 50  # a client is displaced only for a lead of this many times the cost, so 2% is lost
_LEAST_PRICE = 5e-4  # seconds to stop a sequence and start it again, which on a GPU is most of it


class FairSlots:
    """The client that has had least goes first. This lasts for one step.

    Each running sequence counts as time already had. Without that, whoever is a little behind
    would take every slot, and then be far ahead.
    """

    def __init__(self, shares: Shares, preemptor: Preemptor, pacer: Pacer, lazy: bool) -> None:
        """If it is `lazy`, no slot goes to a prompt that the step would have no room for."""
        self._shares, self._preemptor = shares, preemptor
        self._budget = pacer.budget if lazy else math.inf
        clients = shares.clients.values()
        # Those that ran before this step. Nobody is displaced in the step that starts it.
        self._settled = {client: client.running[:] for client in clients}
        self._prompts = {
            client: [s for s in client.running if not s.decoding and not s.mask_pending]
            for client in clients
        }
        self._started_tokens: Counter[ClientQueue] = Counter()
        lengths = [len(s.tokens) for client in clients for s in client.running] or [1]
        step = pacer.cost.predict(pacer.cost.empty.plus_decodes(lengths))
        self._slot_price = _LOOK_AHEAD * step / len(lengths)

    def peek(self) -> Sequence | None:
        wanting = [c for c in self._settled if c.waiting or self._fills_a_step(c)]
        client = min(
            wanting, key=lambda c: (not c.starts_at_once, self._time_used(c)), default=None
        )
        if client is None or self._fills_a_step(client):
            return None
        return client.peek()

    def victim(self, newcomer: Sequence) -> Sequence | None:
        """One of the client that has had most."""
        client = self._shares.of(newcomer)
        others = [c for c, settled in self._settled.items() if settled and c is not client]
        if client.starts_at_once:  # but a client that asks for no more than one slot keeps it
            others = [other for other in others if other.waiting or len(other.running) > 1]
        if not others:
            return None
        other = max(others, key=self._time_used)
        lead = (self._time_used(other, -1) - self._time_used(client, +1)) * other.weight
        if client.starts_at_once:
            lead = math.inf
        if lead <= 0:
            return None
        victim = max(reversed(self._settled[other]), key=_dispensable)
        price = max(self._preemptor.price(victim), _LEAST_PRICE) if victim.computed else 0.0
        if lead <= _PAYBACK * price:
            return None
        self._settled[other].remove(victim)
        self._prompts[other] = [s for s in self._prompts[other] if s is not victim]
        return victim

    def started(self, sequence: Sequence) -> None:
        if not sequence.decoding:
            self._started_tokens[self._shares.of(sequence)] += sequence.pending

    def _time_used(self, client: ClientQueue, more_slots: int = 0) -> float:
        slots = len(client.running) + more_slots
        return client.spent + slots * self._slot_price / client.weight

    def _fills_a_step(self, client: ClientQueue) -> bool:
        """Whether the prompts that go before its next one fill a step."""
        first = client.peek()
        before = [s.pending for s in self._prompts[client] if not first or s.rank < first.rank]
        return sum(before) + self._started_tokens[client] >= self._budget


def _dispensable(sequence: Sequence) -> tuple[int, bool, int]:
    """Greatest is the least urgent, then one whose stream has not begun, then the cheapest."""
    return sequence.rank.effective_priority, not sequence.generated, -sequence.computed
