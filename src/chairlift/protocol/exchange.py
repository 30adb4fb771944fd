"""One request: the jobs that it becomes, and its reply, whole or as a stream of chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from chairlift.engine.job import Job, Update
from chairlift.files.json import to_json
from chairlift.protocol.errors import ApiError
from chairlift.protocol.schemas import Object
from chairlift.protocol.target import Target
from chairlift.request import Choice, Result

Encode = Callable[[Any], str]

_BYTES_PER_ENTRY = 32  # a token, or a logprob


class Usage(NamedTuple):
    prompt: int  # with the cached
    cached: int
    output: int  # with the reasoning
    reasoning: int


class Exchange(ABC):
    def __init__(self, target: Target, jobs: list[Job]) -> None:
        self.target = target
        self.jobs = jobs
        self.sequences = sum(job.params.n for job in jobs)
        self.results: dict[Job, Result] = {}
        for index, job in enumerate(jobs):
            job.index = index

    def places(self, capacity: int) -> int:
        """How many it takes in a queue of that size."""
        return self.sequences

    def absorb(self, updates: Iterable[Update]) -> None:
        """Takes the engine's news. Raises if a job has failed."""
        for job, _, result in updates:
            if result and job.failure:
                raise job.failure
            if result:
                self.results[job] = result

    @property
    def done(self) -> bool:
        return len(self.results) == len(self.jobs)

    def reply(self) -> Object:
        whole = self.lazy_reply().items()
        return {key: list(part) if isinstance(part, Iterator) else part for key, part in whole}

    @abstractmethod
    def lazy_reply(self) -> Object:
        """A field may be an iterator, so that a huge reply never has to exist as objects."""

    @property
    def usage(self) -> Usage:
        results = list(self.results.values())
        choices = [choice for result in results for choice in result.choices]
        return Usage(
            sum(len(result.prompt_token_ids) for result in results),
            sum(result.cached_tokens for result in results),
            sum(len(choice.token_ids) for choice in choices),
            sum(choice.reasoning_tokens for choice in choices),
        )

    def size(self, tokens: int) -> int:
        """Roughly the bytes that so many more output tokens will add to the reply."""
        return tokens * (1 + (self.jobs[0].params.logprobs or 0)) * _BYTES_PER_ENTRY


class Streamable(Exchange):
    """A stream is `opening`, then `chunks` until it is `done`, then `closing` and `ending`."""

    ending = ""

    def __init__(self, target: Target, jobs: list[Job], stream: bool) -> None:
        super().__init__(target, jobs)
        self.stream = stream
        for job in jobs:
            job.streaming = stream

    def opening(self) -> list[Object]:
        return []

    def chunks(self, updates: Iterable[Update]) -> list[Object]:
        """Absorbs them, and gives what to send."""
        chunks = []
        for update in updates:
            job, delta, _ = update
            if delta:
                chunks += self._chunks(job, job.index * job.params.n + delta.choice, delta)
            self.absorb([update])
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
    def _chunks(self, job: Job, index: int, delta: Choice) -> list[Object]: ...
