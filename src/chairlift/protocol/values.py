"""What any field's value has to be, before a template or a grammar gets to see it."""

import re
from collections.abc import Iterator
from functools import reduce
from math import isinf
from operator import getitem
from typing import Any

from chairlift.errors import RequestError
from chairlift.validation import locate

MAX_ITEMS = 2**14  # at a field's top level
MAX_FIELD_VALUES = 2**17  # at all its levels

_LONG_LISTS = ("guided_choice",)  # with a limit of its own
_SURROGATE = re.compile("[\ud800-\udfff]")

Path = tuple[str | int, ...]


def check_field(name: str, value: Any) -> None:
    if isinstance(value, list | dict) and len(value) > MAX_ITEMS and name not in _LONG_LISTS:
        raise RequestError(f"{name} has over {MAX_ITEMS:,} items", param=name)
    for seen, (path, inner) in enumerate(_walk((name,), value), 1):
        if seen > MAX_FIELD_VALUES:
            raise RequestError(f"{name} has over {MAX_FIELD_VALUES:,} values", param=name)
        if not (problem := _problem(inner)):
            continue
        if not (isinstance(inner, str) and _is_history(path, value)):
            raise RequestError(locate({"loc": path, "msg": problem}), param=name)
        reduce(getitem, path[1:-1], value)[path[-1]] = _SURROGATE.sub("\ufffd", inner)


def _is_history(path: Path, items: Any) -> bool:
    """Whether it is more than the user's newest words. A refusal would then end the session."""
    if path[0] not in ("messages", "input") or len(path) < 3 or not isinstance(items, list):
        return False
    if path[1] != len(items) - 1 or not isinstance(last := items[-1], dict):
        return True
    parts = content if isinstance(content := last.get("content"), list) else []
    has_result = any(isinstance(part, dict) and "tool_use_id" in part for part in parts)
    return last.get("role") != "user" or has_result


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
