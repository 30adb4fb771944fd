"""One choice of one request, as the scheduler sees it."""

from dataclasses import InitVar, dataclass, field
from typing import NamedTuple, Protocol

from chairlift.cache.hashes import BlockHashes
from chairlift.pictures.tile import Tile
from chairlift.request import SamplingParams
from chairlift.scheduling.batch import SampledToken
from chairlift.scheduling.client import ANYONE, Client

NO_TOKEN = -1  # what a backend picks when the logits allow nothing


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


class Rank(NamedTuple):
    """A sequence's place in the queue. The lowest goes first, and no two have the same `serial`."""

    effective_priority: int  # `priority`, unless a long wait or a slow grammar has changed it
    by_policy: float
    serial: int  # its number in order of arrival
    priority: int  # its request's, or one less urgent if that is a bulk request


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """There are no phases: `computed` catches up with `tokens`, and then a token is sampled."""

    # What was asked for.
    tokens: list[int]  # the prompt, and then the answer so far
    limit: int  # the length at which it ends
    params: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0
    request_id: int = 0
    guide: Guide | None = None
    arrived_at: float = 0.0
    namespace: InitVar[bytes] = b""  # of its cached state
    client: Client = ANYONE
    boundary: int = 0  # where a pair's second text begins, or what follows an embedder's prompt
    tiles: tuple[Tile, ...] = ()  # of the prompt's pictures, in order
    prompt_length: int = field(init=False)
    hashes: BlockHashes = field(init=False)

    # How far it has come.
    computed: int = 0  # tokens whose KV is in the pool
    unscored: int = 0  # prompt logprobs still owed
    masks: list[bytes] | None = None  # from its guide: for its next token, and then for its draft
    finish_reason: str | None = None
    fault: BaseException | None = None  # of its guide or the tower, which ends it alone

    # Where it is.
    rank: Rank = field(init=False)
    added_at: int = 0  # on the queue's clock of computed tokens
    prompt_work: int = 0  # the rows that its prompt needed then: no cached ones, and its pictures
    slot: int | None = None
    opened_in: int | None = None  # the backend's slot that holds its state

    # For reports.
    admitted_at: float | None = None
    cached: int = 0  # prompt tokens that came from the prefix cache
    preemptions: int = 0
    reached: int = 0  # the most that it had computed when preempted, or when a read began

    def __post_init__(self, namespace: bytes) -> None:
        self.prompt_length = len(self.tokens)
        salt = self.client.salt
        self.hashes = BlockHashes(self.tokens, namespace + salt, salt, self.tiles)
        if self.params.prompt_logprobs is not None:
            self.unscored = self.prompt_length - 1

    @property
    def serial(self) -> int:
        return self.rank.serial

    @property
    def priority(self) -> int:
        return self.rank.priority

    @property
    def max_tokens(self) -> int:
        return self.limit - self.prompt_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def mask_pending(self) -> bool:
        """It cannot be sampled, since its guide has yet to say what may come next."""
        return self.guide is not None and not self.masks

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

    def advance(
        self, ran: list[int], scored: list[SampledToken], sampled: list[SampledToken]
    ) -> list[SampledToken]:
        """Takes in a step that `ran` these tokens, and gives the sampled ones that are kept.

        The first sampled token is always kept. Each later one follows a guess, and is kept only if
        every guess before it was right.
        """
        guesses = len(sampled) - 1 if sampled else 0
        self.computed += len(ran) - guesses
        self.unscored -= len(scored)
        if self.fault or (scored and any(token == NO_TOKEN for token, _, _ in scored)):
            self.finish_reason = "error"
            return []
        if self.computed == self.limit:  # a prompt that was only to be scored
            self.finish_reason = "length"
            return []
        for row, (token, _, _) in enumerate(sampled):
            self.append(token)
            if row < guesses:
                right = token == ran[row + 1]
                self.computed += right
                if self.finish_reason or not right:
                    return sampled[: row + 1]
        return sampled

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.masks = None
        if token == NO_TOKEN:
            self.finish_reason = "error"
        elif token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.limit:
            self.finish_reason = "length"
