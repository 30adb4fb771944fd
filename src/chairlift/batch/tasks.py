"""A row on its way in, and on its way out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from chairlift.protocol.schemas import Object


@dataclass
class Task:
    line: int
    values: Object = field(default_factory=dict)  # what comes back beside the answer
    url: Any = None
    body: Any = None
    problem: str | None = None  # why it cannot even be sent


class Answer(NamedTuple):
    status: int
    body: Object  # OpenAI's reply, or its error


class Runner(Protocol):
    """Where rows are answered: in this process, or on a cluster."""

    identity: Object  # all that decides the answers, apart from the rows

    def answer(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Answer | None]]:
        """In any order, reading only a little ahead. A task with a problem gets no answer."""

    def close(self) -> None: ...
