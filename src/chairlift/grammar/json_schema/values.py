"""JSON's values, as JSON Schema compares and finds them."""

from collections.abc import Hashable
from fractions import Fraction
from typing import Any


def exact(number: int | float) -> Fraction:
    """As it was written, and not as a float holds it."""
    return Fraction(repr(number))


def identity(value: Any) -> Hashable:
    """Equal for equal values: 1 is 1.0 and is not true, and the order of keys is no matter."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((key, identity(inner)) for key, inner in value.items())
    return (bool, value) if isinstance(value, bool) else value


def pointed_at(value: Any, pointer: str) -> Any:
    """The part that a JSON Pointer such as `#/$defs/name` leads to, or None."""
    for step in pointer.split("/")[1:]:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        key = step.replace("~1", "/").replace("~0", "~")
        value = value.get(key) if isinstance(value, dict) else None
    return value
