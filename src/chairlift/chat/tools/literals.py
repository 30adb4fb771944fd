"""Reads values as JSON or Python writes them.

Python's own parser would refuse a function named `get-time` and an argument named `from`.
"""

import re
from collections.abc import Iterator
from typing import Any

from chairlift.files.json import MAX_DEPTH

CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}

_SCALAR = "|".join([*CONSTANTS, r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?"])
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv0\\/'\"", "\a\b\f\n\r\t\v\0\\/'\"", strict=True)) | {"\n": ""}


class Reader:
    """Space between the parts is skipped. Whatever is not expected raises ValueError."""

    brackets: tuple[str, ...] = ("[]",)

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def take(self, mark: str) -> bool:
        self._skip()
        found = self._text.startswith(mark, self._at)
        if found:
            self._at += len(mark)
        return found

    def expect(self, mark: str) -> None:
        if not self.take(mark):
            raise ValueError(f"{mark} is missing")

    def match(self, pattern: str) -> str:
        self._skip()
        return self.exactly(pattern)

    def exactly(self, pattern: str) -> str:
        """Like `match`, where space counts."""
        if not (found := re.compile(pattern, re.DOTALL).match(self._text, self._at)):
            raise ValueError(f"nothing matches {pattern}")
        self._at = found.end()
        return found[0]

    def until(self, ending: str) -> str:
        start, end = self._at, self._text.index(ending, self._at)
        self._at = end + len(ending)
        return self._text[start:end]

    def end(self) -> None:
        self.match(r"\Z")

    def items(self, closing: str) -> Iterator[None]:
        """Stops before each item of a list with commas, for the caller to read it."""
        while not self.take(closing):
            yield
            if not self.take(","):
                self.expect(closing)
                return

    def value(self, depth: int = 1) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if self.take("{"):
            return {self._key(): self.value(depth + 1) for _ in self.items("}")}
        for pair in self.brackets:
            if self.take(pair[0]):
                return [self.value(depth + 1) for _ in self.items(pair[1])]
        if (text := self.string()) is not None:
            return text
        if (word := self.match(_SCALAR)) in CONSTANTS:
            return CONSTANTS[word]
        return int(word) if word.lstrip("-").isdigit() else float(word)

    def string(self) -> str | None:
        for quote in ('"""', "'''", '"', "'"):
            if self.take(quote):
                text = _ESCAPE.sub(_unescaped, self.exactly(rf"(?:\\.|(?!{quote}).)*+"))
                self.expect(quote)
                return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins the pairs
        return None

    def bare_key(self) -> str:
        return self.match(r"-?\d+")

    def _key(self) -> str:
        key = self.bare_key() if (quoted := self.string()) is None else quoted
        self.expect(":")
        return key

    def _skip(self) -> None:
        self.exactly(r"\s*")


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if code[1:] else _ESCAPED.get(code, escape[0])
