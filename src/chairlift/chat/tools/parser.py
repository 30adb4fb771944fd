"""Finds the calls in an answer as it streams."""

from collections.abc import Sequence
from typing import NamedTuple

from chairlift.chat.tools.definitions import Tool, parameters
from chairlift.chat.tools.dialect import Dialect, to_text
from chairlift.text.stream import Scanner

_PIECE = 256  # characters scanned at a time, so that a long answer costs linear time


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallParser:
    """Splits an answer into text and calls. What does not parse as a call stays text."""

    def __init__(
        self, dialect: Dialect, tools: Sequence[Tool], several: bool = True, bare: bool = True
    ) -> None:
        """With `bare`, a call counts in some forms even if the model has left its opening out."""
        self._several = several
        self.count = 0
        self.spans: list[range] = []  # where in the answer the last push's text is from
        self._dialect = dialect
        self._schemas = {tool["function"]["name"]: parameters(tool) for tool in tools}
        self._openings = list(dialect.openings)
        for name in self._schemas if bare else ():
            self._openings += dialect.bare_openings(name)
        self._scanner = Scanner(self._openings)
        self._block = None if dialect.openings else _Block(dialect, "")
        self._shown: list[tuple[int, str]] = []
        self._found: list[ParsedCall] = []
        self._space: list[tuple[int, str]] = []  # held back, since around a call it is only layout
        self._at = 0  # characters that are known to be text or calls
        self._called_at = 0  # where the last call's closing ended
        self._blank = True  # no text has come yet

    def push(self, text: str, last: bool) -> tuple[str, list[ParsedCall]]:
        for start in range(0, len(text), _PIECE):
            piece = text[start : start + _PIECE]
            while piece:
                piece = self._in_call(self._block, piece) if self._block else self._in_text(piece)
        if last:
            held, called = self._scanner.flush(), self.count or self._found
            self._show(
                "" if called and held[1:] and self._dialect.trailer.startswith(held) else held
            )
            if self._block:
                self._close(self._block)
            self._shown += () if self.count or self._found else self._space
        content, calls = "".join(text for _, text in self._shown), self._found
        self.spans = [range(at, at + len(text)) for at, text in self._shown if text]
        self._shown, self._found = [], []
        calls = calls if self._several else calls[: 1 - self.count]
        self.count += len(calls)
        return content, calls

    def _in_text(self, text: str) -> str:
        """Both this and `_in_call` return what they leave for the other."""
        self._show(self._scanner.push(text))
        opening, rest = self._scanner.found, self._scanner.rest
        if not opening:
            return rest
        self._scanner = Scanner(self._openings)
        if opening == self._dialect.trailer:
            self._at += len(opening)
            self._space = [(at, space) for at, space in self._space if at < self._called_at]
        elif opening in self._dialect.openings:
            self._block = _Block(self._dialect, opening)
        elif self._blank or self._dialect.bare_anywhere:  # it is the start of the call itself
            self._block, rest = _Block(self._dialect, ""), opening + rest
        else:
            self._show(opening)
        return rest

    def _in_call(self, block: "_Block", text: str) -> str:
        if block.blank and text.strip() and not text.lstrip().startswith(self._dialect.first):
            self._close(block)
            return text
        rest = block.push(text)
        if block.closed:
            self._close(block)
        return rest

    def _close(self, block: "_Block") -> None:
        self._block, text = None, "".join(block.parts)
        if calls := self._parse(text):
            self._found += calls
            self._at = self._called_at = self._at + len(block.opening) + len(text)
            self._scanner = Scanner([*self._openings, *filter(None, [self._dialect.trailer])])
        else:
            self._show(block.opening + text)

    def _parse(self, text: str) -> list[ParsedCall]:
        calls = []
        try:
            for name, arguments in self._dialect.read(text, self._schemas):
                if name not in self._schemas or not isinstance(arguments, dict):
                    return []
                calls.append(ParsedCall(name, to_text(arguments, allow_nan=False)))
                calls[-1].arguments.encode()  # with half a character it could not be sent back
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return []
        return calls

    def _show(self, text: str) -> None:
        if shown := text.rstrip():
            self._shown += (*self._space, (self._at, shown))
            self._space, self._blank = [], False
        self._space.append((self._at + len(shown), text[len(shown) :]))
        self._at += len(text)


class _Block:
    """The text from an opening up to and including its closing."""

    def __init__(self, dialect: Dialect, opening: str) -> None:
        self.opening = opening
        self.parts: list[str] = []
        self.blank = True
        self.closed = False
        self._dialect = dialect
        self._depth = 0
        self._quote = ""  # what will end the string in progress
        self._scanner = self._next_scanner()

    def push(self, text: str) -> str:
        """Returns what comes after the closing."""
        dialect, rest = self._dialect, text
        self.blank = self.blank and not text.strip()
        while rest and not self.closed:
            self._scanner.push(rest)
            mark, rest = self._scanner.found, self._scanner.rest
            if not mark:
                break
            if self._quote:
                self._quote = "" if mark == self._quote else self._quote
            elif mark in dialect.quotes:
                self._quote = dialect.quotes[mark]
            else:
                self._depth += 1 if mark == dialect.nesting else -1
                self.closed = self._depth <= 0 or mark == dialect.trailer
            self._scanner = self._next_scanner()
        self.parts.append(text[: len(text) - len(rest)])
        return rest

    def _next_scanner(self) -> Scanner:
        dialect = self._dialect
        if self._quote:
            escapes = ["\\\\", f"\\{self._quote}"] if dialect.escapes else []
            return Scanner([self._quote, *escapes])
        return Scanner(
            [*filter(None, (dialect.closing, dialect.nesting, dialect.trailer)), *dialect.quotes]
        )
