"""Who a request comes from, and which model it means."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from threading import Event
from typing import NamedTuple, TypeVar

from chairlift.engine.intake import Intake
from chairlift.protocol.errors import ApiError

T = TypeVar("T")


@dataclass(frozen=True)
class Caller:
    name: str = ""  # of its key
    gone: Event = field(default_factory=Event)

    def check(self) -> None:
        """Long work calls this now and then, so that it ends when nobody waits for it."""
        if self.gone.is_set():
            raise ApiError(499, "the client has left")

    def checking(self, items: Iterable[T]) -> Iterator[T]:
        """With a check before each."""
        for item in items:
            self.check()
            yield item


class Target(NamedTuple):
    intake: Intake
    name: str  # as replies give it
    adapter: str | None = None
