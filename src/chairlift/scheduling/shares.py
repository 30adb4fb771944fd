"""Each client's queue, and how much of the machine's time each has had for its weight."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.plan import Chunk
from chairlift.scheduling.sequence import Sequence, by_rank, remove_ranked

_CREDIT = 1.0  # seconds: the most that a client saves up by asking for less than its share


@dataclass(eq=False, slots=True)
class Account:
    weight: float
    spent: float = 0.0  # seconds, divided by the weight
    waiting: list[Sequence] = field(default_factory=list)  # in order of rank
    raise_at: int = 0  # the work after which aging may raise another
    open: int = 0  # waiting or running
    starts_at_once: bool = False  # it is within its share, and had no queue


def divided(seconds: float, chunks: list[Chunk], cost: CostModel) -> list[tuple[Sequence, float]]:
    """A step's measured time, in proportion to the price of each chunk's own work."""
    prices = [cost.price(c.start, len(c.tokens), c.scored + c.sampled) for c in chunks]
    rate = seconds / sum(prices)
    return [(chunk.sequence, rate * price) for chunk, price in zip(chunks, prices, strict=True)]


class Shares:
    """As a collection, it is all the sequences that wait."""

    def __init__(self, cost: CostModel) -> None:
        self.active: dict[str, Account] = {}
        self._cost = cost
        self._indebted: dict[str, float] = {}  # what idle clients had spent, until all are idle
        self._level = 0.0  # what the clients that want more have all spent
        self._waiting = 0

    def __len__(self) -> int:
        return self._waiting

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(account.waiting for account in self.active.values())

    @property
    def contested(self) -> bool:
        return len(self.active) > 1

    def of(self, sequence: Sequence) -> Account:
        return self.active[sequence.client.name]

    def grouped(self, sequences: list[Sequence]) -> dict[Account, list[Sequence]]:
        groups: dict[Account, list[Sequence]] = {account: [] for account in self.active.values()}
        for sequence in sequences:
            groups[self.of(sequence)].append(sequence)
        return groups

    def join(self, sequence: Sequence) -> None:
        name, weight = sequence.client.name, sequence.client.weight
        if (account := self.active.get(name)) is None:
            least = self._level - _CREDIT / weight
            account = self.active[name] = Account(
                weight, max(self._indebted.pop(name, least), least)
            )
        account.weight = weight
        account.open += 1
        account.starts_at_once |= not account.waiting and account.spent <= self._level
        self.put(sequence)

    def leave(self, sequence: Sequence) -> None:
        account = self.of(sequence)
        account.open -= 1
        if not account.open:
            del self.active[sequence.client.name]
            self._indebted[sequence.client.name] = account.spent
        if not self.active:
            self._indebted.clear()

    def put(self, sequence: Sequence) -> None:
        insort(self.of(sequence).waiting, sequence, key=by_rank)
        self._waiting += 1

    def take(self, sequence: Sequence) -> None:
        account = self.of(sequence)
        remove_ranked(account.waiting, sequence)
        account.starts_at_once = False
        self._waiting -= 1

    def charge(self, chunks: list[Chunk], seconds: float, running: list[Sequence]) -> None:
        if not self.contested:
            self.bill(chunks[0].sequence, seconds)
            self._level = self.of(chunks[0].sequence).spent
            return
        for sequence, part in divided(seconds, chunks, self._cost):
            self.bill(sequence, part)
        self._raise_level({self.of(s) for s in running if not s.decoding})

    def bill(self, sequence: Sequence, seconds: float) -> None:
        if account := self.active.get(sequence.client.name):
            account.spent += seconds / account.weight

    def _raise_level(self, prefilling: set[Account]) -> None:
        """A client that gets all it asks for keeps up, or it could starve the others later."""
        accounts = self.active.values()
        wanting = [each.spent for each in accounts if each.waiting or each in prefilling]
        self._level = max(self._level, min(wanting, default=max(a.spent for a in accounts)))
        for account in accounts:
            account.spent = max(account.spent, self._level - _CREDIT / account.weight)
