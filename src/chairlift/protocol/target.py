"""Which model a request means."""

from typing import NamedTuple

from chairlift.inputs.processor import InputProcessor


class Target(NamedTuple):
    inputs: InputProcessor
    name: str  # as replies give it
    adapter: str | None = None
