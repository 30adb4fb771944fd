"""One choice of one request, as the scheduler sees it."""

from bisect import bisect_left
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from chairlift.cache.hashes import BlockHashes
from chairlift.request import SamplingParams
from chairlift.scheduling.client import ANYONE, Client
from chairlift.scheduling.lookup import Lookup

NO_TOKEN = -1  # what a backend picks when the logits allow nothing
FIRST, LAST = -(2**64), 2**64  # urgencies beyond every priority


class Guide(Protocol):
    """A constraint on what a sequence may say next, such as a grammar."""

    @property
    def grammar(self) -> object:
        """What guides that follow the same one have in common. With None, every mask is quick."""

    @property
    def failure(self) -> str:
        """Why it allows nothing more, if it knows."""

    def forced(self, tokens: list[int]) -> list[int]:
        """The tokens that are all but certain to follow `tokens`."""

    def masks(self, tokens: list[int], draft: list[int]) -> list[bytes]:
        """A bit for each allowed id, after `tokens` and then after some or all of `draft`."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """There are no phases: `computed` catches up with `tokens`, and then a token is sampled."""

    tokens: list[int]
    limit: int  # the length at which it ends
    params: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0
    request_id: int = 0
    guide: Guide | None = None
    arrived_at: float = 0.0
    namespace: bytes = b""  # of its cached state
    client: Client = ANYONE
    boundary: int = 0  # where a pair's second text begins, or what follows an embedder's prompt

    prompt_length: int = field(init=False)
    computed: int = 0  # tokens whose KV is in the pool
    unscored: int = 0  # prompt logprobs still owed
    cached: int = 0  # prompt tokens that came from the prefix cache
    preemptions: int = 0
    reached: int = 0  # the most that it had computed when preempted, or when a read began
    rank: tuple[int, int, int] = (0, 0, 0)  # lowest goes first: urgency, due, serial
    added_at: int = 0  # on the scheduler's clock of work
    running: bool = False
    slot: int | None = None
    opened_in: int | None = None  # the backend's slot that holds its state
    admitted_at: float | None = None
    sampled_at: float | None = None
    masks: list[bytes] = field(default_factory=list)
    masked: int = 0  # the length that they follow
    finish_reason: str | None = None
    fault: Exception | None = None  # of its guide, which ends it alone
    hashes: BlockHashes = field(init=False)
    lookup: Lookup | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.namespace += self.client.salt
        self.hashes = BlockHashes(self.tokens, self.namespace, self.client.salt)
        if self.params.prompt_logprobs is not None:
            self.unscored = self.prompt_length - 1

    @property
    def serial(self) -> int:
        """Its number in order of arrival."""
        return self.rank[2]

    @property
    def urgency(self) -> int:
        """Its priority, unless the scheduler has raised or lowered it."""
        return self.rank[0]

    @property
    def late(self) -> bool:
        """It cannot be sampled, since its guide has yet to say what may come next."""
        return self.guide is not None and self.masked != len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.prompt_length <= self.computed == len(self.tokens) - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache: those before the first whose logits it needs."""
        return len(self.tokens) - 1 - self.unscored

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token == NO_TOKEN:
            self.finish_reason = "error"
        elif token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.limit:
            self.finish_reason = "length"


by_rank = attrgetter("rank")


def remove_ranked(ranked: list[Sequence], sequence: Sequence) -> None:
    del ranked[bisect_left(ranked, sequence.rank, key=by_rank)]
