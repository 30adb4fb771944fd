"""Finds the calls in an answer as it streams."""

import json
import re
from collections.abc import Sequence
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
        self._scanner = Scanner([dialect.opening] if dialect.opening else [])
        self._call: str | None = None if dialect.opening else ""
        self._space = ""  # held back, since around a call it is only layout

    def push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        content, calls = "", []
        while text:
            if self._call is None:
                content += self._content(self._scanner.push(text))
                text = self._scanner.rest
                if self._scanner.found:
                    self._call, self._scanner = "", Scanner([self._dialect.opening])
            else:
                shown, found, text = self._extend(text)
                content += self._content(shown)
                calls += found
        if last:
            found = self._parse(self._call or "")
            unparsed = "" if found or self._call is None else self._dialect.opening + self._call
            content += self._content(self._scanner.flush() + unparsed)
            content += "" if self.count or calls or found else self._space
            calls += found
        calls = calls if self._several else calls[: 1 - self.count]
        self.count += len(calls)
        return content, calls

    def _extend(self, text: str) -> tuple[str, list[Call], str]:
        """Adds to the call in progress. Once it closes: its text or its calls, and what follows."""
        closing, before = self._dialect.closing, self._call or ""
        self._call = whole = before + text
        if not closing and whole.lstrip()[:1] not in ("", "{"):
            self._call = None
            return "", [], whole
        at = whole.find(closing, max(len(before) - len(closing) + 1, 0)) if closing else -1
        while at >= 0 and '"' in _JSON_STRING.sub("", whole[:at]):  # the tag is inside a string
            at = whole.find(closing, at + 1)
        if at < 0:
            return "", [], ""
        self._call, found, end = None, self._parse(whole[:at]), at + len(closing)
        return "" if found else self._dialect.opening + whole[:end], found, whole[end:]

    def _content(self, text: str) -> str:
        text = self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        return shown

    def _parse(self, text: str) -> list[Call]:
        calls = []
        try:
            while text := text.lstrip("; \t\r\n"):
                end = json.JSONDecoder().raw_decode(text)[1]
                call, text = parse_json(text[:end]), text[end:]
                # Outside tags, JSON with only a name is more likely an answer than a call.
                implied: Any = {} if self._dialect.opening else None
                arguments = call.get("arguments", call.get("parameters", implied))
                if call["name"] not in self._names or not isinstance(arguments, dict):
                    return []
                calls.append(Call(call["name"], to_text(arguments, allow_nan=False)))
        except (ValueError, KeyError, AttributeError, RecursionError):
            return []
        return calls
