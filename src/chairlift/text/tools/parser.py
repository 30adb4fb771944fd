"""Finds the calls in an answer as it streams."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from chairlift.files.json import parse_json
from chairlift.text.stream import Scanner
from chairlift.text.tools.definitions import Tool
from chairlift.text.tools.dialects import Dialect, to_text

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallParser:
    """Splits an answer into text and calls. What does not parse as a call stays text."""

    def __init__(self, dialect: Dialect, tools: Sequence[Tool], several: bool = True) -> None:
        self._several = several
        self.count = 0
        self._dialect = dialect
        self._names = [tool["function"]["name"] for tool in tools]
        self._scanner = Scanner(dialect.openings)
        self._opening = ""  # of the call in progress, as the model wrote it
        self._call: str | None = None if dialect.opening else ""
        self._space = ""  # held back, since around a call it is only layout

    def push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        content, calls = "", []
        while text:
            if self._call is None:
                content += self._content(self._scanner.push(text))
                text = self._scanner.rest
                if self._scanner.found:
                    self._opening, self._call = self._scanner.found, ""
                    self._scanner = Scanner(self._dialect.openings)
            else:
                shown, found, text = self._extend(text)
                content += self._content(shown)
                calls += found
        if last:
            found = self._parse(self._call or "")
            unparsed = "" if found or self._call is None else self._opening + self._call
            content += self._content(self._scanner.flush() + unparsed)
            content += "" if self.count or calls or found else self._space
            calls += found
        calls = calls if self._several else calls[: 1 - self.count]
        self.count += len(calls)
        return content, calls

    def _extend(self, text: str) -> tuple[str, list[Call], str]:
        """Adds to the call in progress. Once it closes: its text or its calls, and what follows."""
        seen, whole = len(self._call or ""), (self._call or "") + text
        self._call, closing = whole, self._dialect.closing
        if not closing and whole.lstrip()[:1] not in ("", "[" if self._dialect.listed else "{"):
            self._call = None
            return self._opening, [], whole
        at = _list_end(whole, seen) if self._dialect.listed else _find_tag(whole, seen, closing)
        if at < 0:
            return "", [], ""
        self._call, found, end = None, self._parse(whole[:at]), at + len(closing)
        return "" if found else self._opening + whole[:end], found, whole[end:]

    def _content(self, text: str) -> str:
        text = self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        return shown

    def _parse(self, text: str) -> list[Call]:
        calls = []
        try:
            for call in parse_json(text) if self._dialect.listed else _each_value(text):
                # Outside tags, JSON with only a name is more likely an answer than a call.
                implied: Any = {} if self._dialect.opening else None
                arguments = call.get("arguments", call.get("parameters", implied))
                if call["name"] not in self._names or not isinstance(arguments, dict):
                    return []
                calls.append(Call(call["name"], to_text(arguments, allow_nan=False)))
        except (ValueError, KeyError, AttributeError, RecursionError):
            return []
        return calls


def _each_value(text: str) -> Iterator[Any]:
    while text := text.lstrip("; \t\r\n"):
        end = json.JSONDecoder().raw_decode(text)[1]
        yield parse_json(text[:end])
        text = text[end:]


def _find_tag(text: str, seen: int, tag: str) -> int:
    """Where `tag` is outside any string, or -1. It is not within the first `seen` characters."""
    at = text.find(tag, max(seen - len(tag) + 1, 0)) if tag else -1
    while at >= 0 and '"' in _JSON_STRING.sub("", text[:at]):
        at = text.find(tag, at + 1)
    return at


def _list_end(text: str, seen: int) -> int:
    """Where the JSON list that `text` starts with ends, or -1. It is longer than `seen`."""
    if "]" in text[seen:]:
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, text.index("["))[1]
    return -1
