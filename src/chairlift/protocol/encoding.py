"""JSON of any size, in calls that are each too short to hold up another thread.

The json module keeps the GIL for a whole document, and every stream would stall meanwhile.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from chairlift.files.json import to_json

_SLICE = 64  # items of a list that are encoded in one call


@dataclass(frozen=True)
class Encoded:
    """A client's own value, which a reply repeats. Its cost is unknown, so a worker encodes it."""

    text: str

    @classmethod
    def of(cls, value: Any) -> Self:
        return cls(to_json(value))


def encode(value: Any) -> Iterator[str]:
    """The text of `to_json` in pieces. An iterator counts as a list."""
    if isinstance(value, Encoded):
        yield value.text
    elif isinstance(value, dict):
        yield "{"
        for index, (key, inner) in enumerate(value.items()):
            yield f",{to_json(key)}:" if index else f"{to_json(key)}:"
            yield from encode(inner)
        yield "}"
    elif isinstance(value, list) and len(value) > _SLICE:
        for start in range(0, len(value), _SLICE):
            yield ("," if start else "[") + to_json(value[start : start + _SLICE])[1:-1]
        yield "]"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, inner in enumerate(value):
            if index:
                yield ","
            yield from encode(inner)
        yield "]"
    else:
        yield to_json(value)


def joined_json(value: Any) -> str:
    return "".join(encode(value))
