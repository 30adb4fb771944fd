"""JSON from users: strict about numbers, and limited in depth."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

MAX_DEPTH = 64


def parse_json(text: str | bytes, numbers: Callable[[str], Any] | None = None) -> Any:
    """Raises ValueError with a message that a user can act on.

    `numbers` reads all but the whole ones, and NaN and Infinity too.
    """
    try:
        value = json.loads(text, parse_float=numbers, parse_constant=numbers or _refuse_constant)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [inner for c in containers for inner in (c.values() if type(c) is dict else c)]
    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def to_json(value: Any) -> str:
    """Compact, strict and all ASCII, so that no reader can mistake text for the end of a line."""
    return _encode(value)


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
