"""A grammar in llguidance's Lark, put together rule by rule."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count

from chairlift.errors import RequestError
from chairlift.grammar.json_schema.document import Budget
from chairlift.grammar.json_schema.scalars import literal

MAX_GRAMMAR = 2**18  # characters

_TAG = re.compile(r"(<[^<>]+>|\[[A-Z_]+\])")


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR:
        raise RequestError(
            f"the constraint has {characters:,} characters or more as a grammar, "
            f"and the limit is {MAX_GRAMMAR:,}"
        )


class Rules:
    """`added` has the tags that are tokens of their own, which no quoted text would match."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self.added = added
        self.budget = Budget()
        self.lines: list[str] = []
        self._numbers = count()
        self._known: dict[tuple[str, str], str] = {}
        self._size = 0

    def name(self, stem: str = "r") -> str:
        return f"{stem}{next(self._numbers)}"

    def define(self, name: str, body: str) -> str:
        self.lines.append(f"{name}: {body}")
        self._size += len(self.lines[-1])
        check_size(self._size)
        return name

    def add(self, body: str, stem: str = "r") -> str:
        if (stem, body) not in self._known:
            self._known[stem, body] = self.define(self.name(stem), body)
        return self._known[stem, body]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back what was added, if it fails: that may name rules which never came."""
        lines = len(self.lines)
        try:
            yield
        except Exception:
            del self.lines[lines:]
            self._known.clear()
            raise

    def terminal(self, body: str) -> str:
        return self.add(body, "T")

    def markup(self, text: str) -> str:
        parts = filter(None, _TAG.split(text))
        return " ".join(f"<[{self.added[p]}]>" if p in self.added else literal(p) for p in parts)

    def ended(self, terminal: str, ending: str) -> str:
        """An ending in plain text joins the terminal, or the lexer would read past it."""
        if ending in self.added:
            return f"{self.terminal(terminal)} {self.markup(ending)}"
        return self.terminal(f"({terminal}) {literal(ending)}")
