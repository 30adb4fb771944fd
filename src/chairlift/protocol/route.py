"""What an API declares for each of its routes, and what a route's function is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from chairlift.protocol.errors import ApiError, openai_error
from chairlift.protocol.history import History, LocalStore
from chairlift.protocol.models import Models, Target
from chairlift.protocol.schemas import Body, Object
from chairlift.request import Task
from chairlift.scheduling.client import ANYONE, Client

B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Context:
    """All that a request's meaning depends on, besides its body."""

    models: Models
    client: Client = ANYONE
    history: History = field(default_factory=lambda: History(LocalStore(), ""))  # the client's

    def parse(self, schema: type[B], given: Any, task: Task | None = None) -> tuple[Target, B]:
        body = schema.parse(given)
        return self.models.resolve(body.model, task), body


@dataclass(frozen=True)
class Route:
    """`prepare` takes the body. It gives a `Prepared`, or the reply if that needs no engine.

    With no `body`, it takes the parameters of the path and the query in one object.
    """

    path: str
    name: str | None  # in /docs, which leaves out a route that has none
    prepare: Callable[[Context, Any], Any]
    body: type[Body] | None = None
    method: str = "POST"
    error_body: Callable[[ApiError], Object] = openai_error  # here and at the paths below
