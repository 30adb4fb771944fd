"""What crosses the engine's boundary. Requests go in, and outputs and statistics come out.

All of it is plain data, which nobody changes once it is made. A request can be pickled, so it can
be made in another process. It equals only itself, and is submitted once.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from chairlift.chat.answer import Sets
from chairlift.chat.reply_form import RAW, ReplyForm
from chairlift.errors import ChairliftError
from chairlift.pictures.tile import Tile
from chairlift.request import Delta, Result, SamplingParams, Timings
from chairlift.scheduling.batch import SampledToken
from chairlift.scheduling.client import ANYONE, Client
from chairlift.scheduling.plan import WorkKind
from chairlift.scheduling.shape import Shape

# Of the pooling requests that are submitted together, so many are in the queue at a time. So
# others' texts need not wait for all of them.
WINDOW = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerationRequest:
    """A prompt to continue."""

    model: str
    tokens: list[int]
    tiles: tuple[Tile, ...] = ()  # of its pictures, each with the run of tokens that it fills
    params: SamplingParams  # with the model's defaults filled in
    client: Client = ANYONE  # whose share of the machine, and whose prefix cache
    index: int = 0  # the caller's number for it
    stream: bool = False  # whether it gets deltas before its result
    choices: int = 1  # of all the requests that came in one body
    limit: int  # the length, with the prompt, at which an answer is cut off
    ends: frozenset[int]  # the tokens with which the model ends its turn
    stop_ids: frozenset[int]  # those that end this answer
    form: ReplyForm = RAW
    sets: Sets = field(default_factory=dict)  # arrays in its schemas that may repeat no item
    grammar: str | None = None  # in Lark
    thinking_budget: int | None = None  # in tokens
    banned_runs: tuple[tuple[int, ...], ...] = ()  # of tokens


@dataclass(frozen=True, kw_only=True, eq=False)
class PoolingRequest:
    """A text that gives one vector: an embedding, or a reranker's score."""

    model: str
    tokens: list[int]
    client: Client = ANYONE
    index: int = 0
    priority: int = 0
    cache_salt: str | None = None
    boundary: int = 0  # where a pair's second text begins, or what follows an embedder's prompt


EngineRequest = GenerationRequest | PoolingRequest


def pixel_bytes(requests: Iterable[EngineRequest]) -> int:
    """What their pictures hold until they end."""
    tiles = (each.tiles for each in requests if isinstance(each, GenerationRequest))
    return sum(tile.pixels.nbytes for tile in chain.from_iterable(tiles))


class Usage(NamedTuple):
    """Tokens. Of a request that ended early, only those that were computed."""

    prompt: int = 0  # with the cached
    cached: int = 0
    output: int = 0  # with the reasoning
    reasoning: int = 0


class EngineOutput(NamedTuple):
    """News of a request. Whatever happens, exactly one output of each request is `last`."""

    request: EngineRequest
    delta: Delta | None = None
    scored: Sequence[SampledToken] = ()  # the whole prompt's logprobs, from its second token on

    last: bool = False
    result: Result | None = None  # of a generation
    vector: Any = None  # of a pooling request, as a NumPy array
    error: ChairliftError | None = None
    usage: Usage = Usage()
    timings: Timings = Timings()


def total_usage(outputs: Iterable[EngineOutput]) -> Usage:
    return Usage(*map(sum, zip(*(output.usage for output in outputs), strict=True)))


OnOutput = Callable[[list[EngineOutput]], None]  # it must not block


class SequenceStats(NamedTuple):
    """What a step did for one choice of one request."""

    request: EngineRequest
    choice: int
    serial: int  # the choice's number in order of arrival
    slot: int | None
    kind: WorkKind
    start: int  # the position of the first token that it computed
    tokens: int  # how many it computed
    sampled: Sequence[int]  # the tokens that it gained


class StepStats(NamedTuple):
    """A finished step of one model. Times are seconds, on the engine's clock."""

    model: str
    start: float
    end: float
    shape: Shape
    work: list[SequenceStats]
    gaps: list[float]  # since its previous token, for each stream that gained one
    running: Mapping[int, int | None]  # afterwards: slots, by serial number
    waiting: int
    kv_usage: float
