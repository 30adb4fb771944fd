"""One request: the jobs that it becomes, and its reply, whole or as a stream of chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from chairlift.files.json import to_json
from chairlift.messages import EngineOutput, EngineRequest, GenerationRequest, Usage, total_usage
from chairlift.protocol.errors import ApiError
from chairlift.protocol.schemas import Object
from chairlift.protocol.target import Target
from chairlift.request import Choice, Result
from chairlift.scheduling.batch import Pick

Encode = Callable[[Any], str]

_BYTES_PER_ENTRY = 32  # a token, or a logprob


class Exchange(ABC):
    def __init__(self, target: Target, requests: Sequence[EngineRequest], **fields: Any) -> None:
        self.target = target
        self.requests: list[Any] = [replace(r, index=i, **fields) for i, r in enumerate(requests)]
        self.sequences = sum(
            r.params.n if isinstance(r, GenerationRequest) else 1 for r in requests
        )
        self.ended: dict[EngineRequest, EngineOutput] = {}
        self.results: dict[EngineRequest, Result] = {}
        self.scored: dict[EngineRequest, Sequence[Pick]] = {}

    def places(self, capacity: int) -> int:
        """How many it takes in a queue of that size."""
        return self.sequences

    def absorb(self, updates: Iterable[EngineOutput]) -> None:
        """Takes the engine's news. Raises if a job has failed."""
        for output in updates:
            if output.error:
                raise output.error
            if output.scored:
                self.scored[output.request] = output.scored
            if output.result:
                self.results[output.request] = output.result
            if output.last:
                self.ended[output.request] = output

    @property
    def done(self) -> bool:
        return len(self.ended) == len(self.requests)

    def reply(self) -> Object:
        whole = self.lazy_reply().items()
        return {key: list(part) if isinstance(part, Iterator) else part for key, part in whole}

    @abstractmethod
    def lazy_reply(self) -> Object:
        """A field may be an iterator, so that a huge reply never has to exist as objects."""

    @property
    def usage(self) -> Usage:
        return total_usage(self.ended.values())

    def size(self, tokens: int) -> int:
        """Roughly the bytes that so many more output tokens will add to the reply."""
        return tokens * (1 + (self.requests[0].params.logprobs or 0)) * _BYTES_PER_ENTRY


class Streamable(Exchange):
    """A stream is `opening`, then `chunks` until it is `done`, then `closing` and `ending`."""

    ending = ""

    def __init__(self, target: Target, jobs: list[GenerationRequest], stream: bool) -> None:
        super().__init__(target, jobs, stream=stream)
        self.stream = stream

    def opening(self) -> list[Object]:
        return []

    def chunks(self, updates: Iterable[EngineOutput]) -> list[Object]:
        """Absorbs them, and gives what to send."""
        chunks = []
        for update in updates:
            self.absorb([update])
            if delta := update.delta:
                job = self.requests[update.request.index]
                chunks += self._chunks(job, job.index * job.params.n + delta.choice, delta)
        return chunks

    @abstractmethod
    def closing(self) -> list[Object]: ...

    @abstractmethod
    def frame(self, chunk: Object, encode: Encode = to_json) -> str: ...

    @abstractmethod
    def ping(self) -> str:
        """What tells this API's clients that a silent stream is alive."""

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """The last frame of a stream that cannot go on."""

    @abstractmethod
    def _chunks(self, job: GenerationRequest, index: int, delta: Choice) -> list[Object]: ...
