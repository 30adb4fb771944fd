"""JSON of any size, in calls that are each too short to hold up another thread.

The json module keeps the GIL for a whole document, and every stream would stall meanwhile.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from json import decoder, scanner
from typing import Any, NoReturn

from chairlift.cancellation import stop_if_cancelled
from chairlift.files.json import MAX_DEPTH, parse_json, to_json
from chairlift.protocol.errors import ApiError

MAX_VALUES = 2**20
MAX_CONTAINERS = 2**17  # each of them lengthens every full garbage collection

_QUICK = 2**17  # bytes, which C reads in a few milliseconds whatever they are
_IDS = re.compile(r"([0-9, \t\n\r]{1,32768})([,\]])")  # a piece of an array of token ids
_SLICE = 64  # items of a list that are encoded in one call
_PART = 2**18  # bytes that are written in one call


def decode(body: bytes) -> Any:
    try:
        if len(body) <= _QUICK:
            return parse_json(body)
        return _CountingDecoder().decode(body.decode(json.detect_encoding(body)))
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


class _CountingDecoder(json.JSONDecoder):
    """The json module's own reader in Python, which lets other threads run."""

    def __init__(self) -> None:
        super().__init__(parse_constant=_refuse_constant)
        self._values = self._containers = self._depth = 0
        self.parse_array = self._nested(self._array, 1)
        self.parse_object = self._nested(decoder.JSONObject, 2)  # type: ignore[attr-defined]
        self.scan_once = scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _nested(self, parse: Callable[..., Any], place: int) -> Callable[..., Any]:
        """`place` is that of the argument with which `parse` reads each value."""

        def counted(*arguments: Any) -> Any:
            self._containers += 1
            self._depth += 1
            if self._containers > MAX_CONTAINERS:
                raise _too_many(MAX_CONTAINERS, "arrays and objects")
            if self._depth > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
            parsed = parse(*arguments[:place], self._value, *arguments[place + 1 :])
            self._depth -= 1
            return parsed

        return counted

    def _array(self, place: tuple[str, int], value: Callable[..., Any]) -> tuple[list[Any], int]:
        """Token ids are most of what is large, and C reads them ten times as fast."""
        text, start = place
        ids: list[Any] = []
        with suppress(ValueError):  # the reader below says what is wrong, and where
            while (piece := _IDS.match(text, start)) and (more := json.loads(f"[{piece[1]}]")):
                ids += more
                start = piece.end()
                stop_if_cancelled()
                if self._values + len(ids) > MAX_VALUES:
                    raise _too_many(MAX_VALUES, "values")
                if piece[2] == "]":
                    self._values += len(ids)
                    return ids, start
        return decoder.JSONArray(place, value)  # type: ignore[attr-defined]

    def _value(self, text: str, start: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise _too_many(MAX_VALUES, "values")
        if not self._values % 1024:
            stop_if_cancelled()
        return self.scan_once(text, start)


def _too_many(limit: int, what: str) -> ApiError:
    return ApiError(413, f"the body has over {limit:,} {what}", code="body_too_large")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def encode(value: Any) -> Iterator[str]:
    """The text of `to_json` in pieces. An iterator counts as a list."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, inner) in enumerate(value.items()):
            yield f"{',' * bool(index)}{to_json(key)}:"
            yield from encode(inner)
        yield "}"
    elif isinstance(value, list) and len(value) > _SLICE:
        for start in range(0, len(value), _SLICE):
            yield ("," if start else "[") + to_json(value[start : start + _SLICE])[1:-1]
        yield "]"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, inner in enumerate(value):
            yield "," * bool(index)
            yield from encode(inner)
        yield "]"
    else:
        yield to_json(value)


def parts(pieces: Iterable[str]) -> list[bytes]:
    """Pieces of text, gathered for writing."""
    done, part = [], bytearray()
    for piece in pieces:
        part += piece.encode()
        if len(part) >= _PART:
            stop_if_cancelled()
            done.append(bytes(part))
            part.clear()
    return [*done, bytes(part)]
