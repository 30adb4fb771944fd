"""The two halves of an answer: requests that are prepared, and a writer of the reply to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from chairlift.files.json import to_json
from chairlift.messages import (
    EngineOutput,
    EngineRequest,
    GenerationRequest,
    Usage,
    pixel_bytes,
    total_usage,
)
from chairlift.protocol.encoding import encode, joined_json
from chairlift.protocol.errors import ApiError
from chairlift.protocol.models import Target
from chairlift.protocol.route import Context
from chairlift.protocol.schemas import Object
from chairlift.request import Choice
from chairlift.scheduling.batch import SampledToken

ToJson = Callable[[Any], str]
MakeWriter = Callable[["Prepared", Context], "ReplyWriter"]

_BYTES_PER_ENTRY = 32  # a token, or a logprob


class Prepared(NamedTuple):
    """What a body has become. It can be pickled, to go from a worker to the engine's process."""

    name: str  # of the model, as replies give it
    requests: list[Any]  # `EngineRequest`s of one kind
    make_writer: MakeWriter  # which holds what the reply needs of the body
    keep_alive: float | None = None

    @classmethod
    def of(
        cls,
        context: Context,
        target: Target,
        requests: Sequence[EngineRequest],
        make_writer: MakeWriter,
        **fields: Any,
    ) -> Self:
        """Numbers the requests, and gives each its client and these `fields`."""
        numbered = [
            replace(request, index=index, client=context.client, **fields)
            for index, request in enumerate(requests)
        ]
        return cls(target.name, numbered, make_writer, target.keep_alive)

    def writer(self, context: Context) -> "ReplyWriter":
        return self.make_writer(self, context)


class ReplyWriter(ABC):
    """It takes the engine's outputs until it is `done`, and then has the reply."""

    def __init__(self, prepared: Prepared, context: Context) -> None:
        self.name, self.requests, _, self.keep_alive = prepared
        self.load_seconds = 0.0  # for which it waited for its model
        self.model = context.models.resolve(self.name).inputs.model
        self.ended: dict[EngineRequest, EngineOutput] = {}

    @property
    def held_bytes(self) -> int:
        """What pictures may make large, for as long as the request waits and runs."""
        return pixel_bytes(self.requests)

    def absorb(self, outputs: Iterable[EngineOutput]) -> None:
        """Raises if a request has failed."""
        for output in outputs:
            if output.error:
                raise output.error
            if output.last:
                self.ended[output.request] = output

    @property
    def done(self) -> bool:
        return len(self.ended) == len(self.requests)

    @property
    def usage(self) -> Usage:
        return total_usage(self.ended.values())

    def reply(self) -> Object:
        whole = self._lazy_reply().items()
        return {key: list(part) if isinstance(part, Iterator) else part for key, part in whole}

    def reply_text(self) -> Iterator[str]:
        """As JSON in pieces, made only as they are taken."""
        yield from encode(self._lazy_reply())

    @abstractmethod
    def places(self, capacity: int) -> int:
        """How many it takes in a queue of that size."""

    @abstractmethod
    def _lazy_reply(self) -> Object:
        """A field may be an iterator, so that a huge reply never has to exist as objects."""


class StreamWriter(ReplyWriter):
    """Of generated text. A stream is `opening`, `frames` until it is `done`, and `closing`."""

    content_type = "text/event-stream; charset=utf-8"
    _ending = ""  # after the last frame

    def __init__(self, prepared: Prepared, context: Context) -> None:
        super().__init__(prepared, context)
        self.stream: bool = self.requests[0].stream
        self._scored: dict[EngineRequest, Sequence[SampledToken]] = {}

    def places(self, capacity: int) -> int:
        return sum(request.params.n for request in self.requests)

    def absorb(self, outputs: Iterable[EngineOutput]) -> None:
        for output in outputs:
            super().absorb([output])
            if output.scored:
                self._scored[output.request] = output.scored

    def choices(self, request: GenerationRequest) -> list[Choice]:
        """Of one that has ended."""
        result = self.ended[request].result
        assert result
        return result.choices

    def size(self, tokens: int) -> int:
        """Roughly the bytes that so many more output tokens will add to the stream."""
        return tokens * (1 + (self.requests[0].params.logprobs or 0)) * _BYTES_PER_ENTRY

    def opening(self) -> Iterator[str]:
        return map(self._frame, self._first_chunks())

    def chunks(self, outputs: Iterable[EngineOutput]) -> Iterator[Object]:
        """Absorbs them, and gives what to send."""
        for output in outputs:
            self.absorb([output])
            if delta := output.delta:
                request = self.requests[output.request.index]
                index = request.index * request.params.n + delta.choice
                yield from self._chunks(request, index, delta)

    def frames(self, outputs: Iterable[EngineOutput], small: bool) -> Iterator[str]:
        """A `small` chunk is encoded in one call, which is quicker."""
        for chunk in self.chunks(outputs):
            yield self._frame(chunk, to_json if small else joined_json)

    def closing(self) -> Iterator[str]:
        yield from map(self._frame, self._last_chunks())
        yield self._ending

    @abstractmethod
    def ping(self) -> str:
        """What tells this API's clients that a silent stream is alive."""

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """The last frame of a stream that cannot go on."""

    @abstractmethod
    def _frame(self, chunk: Object, to_json: ToJson = joined_json) -> str: ...

    def _first_chunks(self) -> list[Object]:
        return []

    @abstractmethod
    def _chunks(self, request: GenerationRequest, index: int, delta: Choice) -> list[Object]: ...

    @abstractmethod
    def _last_chunks(self) -> list[Object]: ...
