"""Who a request comes from, and which model it means."""

from dataclasses import dataclass, field
from threading import Event
from typing import NamedTuple

from chairlift.engine.intake import Intake
from chairlift.protocol.errors import ApiError


@dataclass(frozen=True)
class Caller:
    name: str = ""  # of its key
    gone: Event = field(default_factory=Event)

    def check(self) -> None:
        """Long work calls this now and then, so that it ends when nobody waits for it."""
        if self.gone.is_set():
            raise ApiError(499, "the client has left")


class Target(NamedTuple):
    intake: Intake
    name: str  # as replies give it
    adapter: str | None = None
