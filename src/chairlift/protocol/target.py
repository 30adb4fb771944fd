"""Which model a request means."""

from typing import NamedTuple

from chairlift.engine.intake import Intake


class Target(NamedTuple):
    intake: Intake
    name: str  # as replies give it
    adapter: str | None = None
