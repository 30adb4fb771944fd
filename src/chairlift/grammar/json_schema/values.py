"""JSON's values, as JSON Schema compares them."""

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
