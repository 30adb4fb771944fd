"""How much of the machine's time each client has had for its weight."""

from chairlift.scheduling.client import Client
from chairlift.scheduling.client_queue import ClientQueue
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.plan import Chunk
from chairlift.scheduling.preemption import Preemptor
from chairlift.scheduling.sequence import Sequence

_CREDIT = 1.0  # seconds: the most that a client saves up by asking for less than its share


def divided(seconds: float, chunks: list[Chunk], cost: CostModel) -> list[tuple[Sequence, float]]:
    """A step's measured time, in proportion to the price of each chunk's own work."""
    prices = [cost.price(c.start, len(c.tokens), c.scored + c.sampled) for c in chunks]
    rate = seconds / sum(prices)
    return [(chunk.sequence, rate * price) for chunk, price in zip(chunks, prices, strict=True)]


class Shares:
    def __init__(self, cost: CostModel, preemptor: Preemptor) -> None:
        self.clients: dict[str, ClientQueue] = {}  # those with a sequence that waits or runs
        self._cost, self._preemptor = cost, preemptor
        self._idle: dict[str, float] = {}  # what the others had spent, until all are idle
        self._level = 0.0  # what the clients that want more have all spent

    @property
    def contested(self) -> bool:
        return len(self.clients) > 1

    def of(self, sequence: Sequence) -> ClientQueue:
        return self.clients[sequence.client.name]

    def by_client(self, sequences: list[Sequence]) -> dict[ClientQueue, list[Sequence]]:
        groups: dict[ClientQueue, list[Sequence]] = {queue: [] for queue in self.clients.values()}
        for sequence in sequences:
            groups[self.of(sequence)].append(sequence)
        return groups

    def join(self, client: Client) -> None:
        """It is about to queue a sequence."""
        if client.name not in self.clients:
            least = self._level - _CREDIT / client.weight
            spent = max(self._idle.pop(client.name, least), least)
            self.clients[client.name] = ClientQueue(client.weight, spent, self._preemptor)
        queue = self.clients[client.name]
        queue.weight = client.weight
        if not queue.waiting and queue.spent <= self._level:
            queue.starts_at_once = True

    def leave(self, client: Client) -> None:
        """Its last sequence has ended."""
        self._idle[client.name] = self.clients.pop(client.name).spent
        if not self.clients:
            self._idle.clear()

    def charge(self, chunks: list[Chunk], seconds: float) -> None:
        if self.contested:
            for sequence, part in divided(seconds, chunks, self._cost):
                self.charge_to(sequence, part)
            self._raise_level()
        else:
            self.charge_to(chunks[0].sequence, seconds)
            self._level = self.of(chunks[0].sequence).spent

    def charge_alone(self, sequence: Sequence, seconds: float) -> None:
        """For a part of a step that served no other."""
        self.charge_to(sequence, seconds)
        self._raise_level()

    def charge_to(self, sequence: Sequence, seconds: float) -> None:
        if client := self.clients.get(sequence.client.name):
            client.spent += seconds / client.weight

    def _raise_level(self) -> None:
        """A client that gets all it asks for keeps up, or it could starve the others later."""
        clients = self.clients.values()
        wanting = [c.spent for c in clients if c.waiting or not all(s.decoding for s in c.running)]
        self._level = max(self._level, min(wanting, default=max(c.spent for c in clients)))
        for client in clients:
            client.spent = max(client.spent, self._level - _CREDIT / client.weight)
