"""A row on its way in, what is done to it, and its answer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from chairlift.engine.rounds import Rounds
from chairlift.errors import ChairliftError, EngineError, brief
from chairlift.inputs.processor import InputProcessor
from chairlift.protocol.errors import ApiError, openai_error
from chairlift.protocol.models import Models
from chairlift.protocol.schemas import Object

METHOD = "method of labelling"  # its key in a runner's identity


@dataclass
class Task:
    line: int
    values: Object = field(default_factory=dict)  # what comes back beside the answer
    request: Any = None
    problem: str | None = None  # why it cannot even be sent
    is_large: bool = False  # it has pictures, which take long to prepare and much memory


class Answer(NamedTuple):
    cells: Object
    error: str | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0

    @classmethod
    def failed(cls, error: BaseException) -> "Answer":
        """A failed engine is no fault of the row, which is tried again when the job resumes."""
        if isinstance(error, EngineError):
            raise error
        if not isinstance(error, ChairliftError):
            error = ApiError(500, cause_of(error))
        error = ApiError.of(error)
        return cls({"status_code": error.status, "body": openai_error(error)}, str(error))


def cause_of(error: BaseException) -> str:
    """Our errors and a ValueError say what is wrong with a row. Any other is a bug."""
    if isinstance(error, ChairliftError | ValueError):
        return str(error)
    return f"chairlift met an unexpected {type(error).__name__}: {brief(str(error))}"


class Answerer(NamedTuple):
    """The two halves of the work on one request."""

    prepare: Callable[[Any], Any]  # it is pickled, and runs in a worker
    answer: Callable[[Any], Rounds[Answer]]  # of what `prepare` gave
    trial: Any = None  # a request that fails only if the job's settings are at fault
    shown: Callable[[Any], str] | None = None  # a prepared row, if not as its first request
    decided: Mapping[str, Any] = {}  # at the start. A job records it, as part of its identity


class Work(Protocol):
    """What is done to every row. It and its requests are pickled to reach a cluster."""

    rows_per_slot: int  # in flight

    @property
    def columns(self) -> Sequence[str]:
        """The cells that it adds to a table's row."""

    def request(self, text: str, ordinal: int, /) -> Any:
        """For the prompt of a table's row."""

    def start(self, loaded: Sequence[InputProcessor], models: Models) -> Rounds[Answerer]:
        """Runs once on each engine. An error here stops the job, instead of failing every row.

        `loaded` has the job's model, and then any embedder that helps it.
        """


class Runner(Protocol):
    """Where rows are answered: in this process, or on a cluster."""

    identity: Object  # all that decides the answers, apart from the rows and the work

    def begin(self, work: Work, sample: Any) -> str | None:
        """Comes first. Returns the prompt that the model would see for the `sample` request."""

    def answer(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Answer]]:
        """In any order, reading only a little ahead."""

    def close(self) -> None: ...
