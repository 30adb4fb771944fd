"""What any field's value has to be, before a template or a grammar gets to see it."""

from collections.abc import Iterator
from math import isinf
from string import digits
from typing import Any

from chairlift.errors import RequestError
from chairlift.validation import locate

MAX_ITEMS = 2**14  # at a field's top level
MAX_FIELD_VALUES = 2**17  # at all its levels, since libraries copy and print them under the GIL

_DIGITS = 8  # that count as one more value, since long numbers are slow to read and write
_LONG_LISTS = ("guided_choice",)  # with a limit of its own
_JSON_AS_TEXT = ("arguments", "guided_json", "json", "json_schema")

Path = tuple[str | int, ...]


def check_field(name: str, value: Any) -> None:
    if isinstance(value, list | dict) and len(value) > MAX_ITEMS and name not in _LONG_LISTS:
        raise RequestError(f"{name} has over {MAX_ITEMS:,} items", param=name)
    seen = 0
    for path, inner in _walk((name,), value):
        if (seen := seen + _weight(path, inner)) > MAX_FIELD_VALUES:
            raise RequestError(f"{name} has over {MAX_FIELD_VALUES:,} values", param=name)
        if problem := _problem(inner):
            raise RequestError(locate({"loc": path, "msg": problem}), param=name)


def _weight(path: Path, value: Any) -> int:
    if isinstance(value, str) and path[-1] in _JSON_AS_TEXT:
        return 1 + sum(map(value.count, ",[{")) + sum(map(value.count, digits)) // _DIGITS
    return 1 + (len(repr(value)) // _DIGITS if isinstance(value, int | float) else 0)


def _walk(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk((*path, key), inner)


def _problem(value: Any) -> str | None:
    if isinstance(value, float) and isinf(value):
        return "the number is too large"
    if isinstance(value, dict):
        return _problem("".join(map(str, value)))
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:  # a client has cut a UTF-16 string in two
            return f"not valid Unicode: a lone surrogate at character {error.start}"
    return None
