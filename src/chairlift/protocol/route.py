"""What an API declares for each of its routes, and what a route's function is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from chairlift.protocol.durations import keep_alive_seconds
from chairlift.protocol.errors import ApiError, openai_error
from chairlift.protocol.history import History, LocalStore
from chairlift.protocol.models import Models, Target
from chairlift.protocol.schemas import Body, Object
from chairlift.request import Task
from chairlift.scheduling.client import ANYONE, Client

B = TypeVar("B", bound=Body)


class Running(NamedTuple):
    """A model that is loaded."""

    name: str
    bytes: int  # that are set aside for it
    seconds_left: float  # until it is unloaded, if no request comes


@dataclass(frozen=True)
class Context:
    """All that a request's meaning depends on, besides its body."""

    models: Models
    client: Client = ANYONE
    history: History = field(default_factory=lambda: History(LocalStore(), ""))  # the client's
    running: Sequence[Running] = ()

    def parse(self, schema: type[B], given: Any, task: Task | None = None) -> tuple[Target, B]:
        body = schema.parse(given)
        return self.target(body, task), body

    def target(self, body: Body, task: Task | None = None) -> Target:
        keep_alive = keep_alive_seconds(body.keep_alive)
        return self.models.resolve(body.model, task)._replace(keep_alive=keep_alive)


class KeepLoaded(NamedTuple):
    """A request that only loads a model, or with a `keep_alive` of 0 unloads it."""

    model: str
    keep_alive: float | None
    reply: bytes


class Pull(NamedTuple):
    """A request to download a model that is not here."""

    model: str
    stream: bool


@dataclass(frozen=True)
class Route:
    """`prepare` takes the body. It gives a `Prepared`, a `KeepLoaded`, a `Pull`, or the reply.

    With no `body`, it takes the parameters of the path and the query in one object.
    """

    path: str
    name: str | None  # in /docs, which leaves out a route that has none
    prepare: Callable[[Context, Any], Any]
    body: type[Body] | None = None
    method: str = "POST"
    error_body: Callable[[ApiError], Object] = openai_error  # here and at the paths below
    lists: bool = False  # it tells of the models on offer, so the server looks for new ones first
