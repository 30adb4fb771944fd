"""A grammar in llguidance's Lark, put together rule by rule."""

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import NoReturn

from chairlift.errors import RequestError, brief
from chairlift.text.grammar import check_size

_TAG = re.compile("(<[^<>]+>)")


class Rules:
    """`added` has the tags that are tokens of their own, which no quoted text would match."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self.added = added
        self.lines: list[str] = []
        self._numbers = count()
        self._size = 0

    def name(self, stem: str = "rule") -> str:
        return f"{stem}_{next(self._numbers)}"

    def add(self, body: str, name: str = "") -> str:
        name, self._size = name or self.name(), self._size + len(body)
        check_size(self._size)
        self.lines.append(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        return self.add(body, self.name("TEXT"))

    def markup(self, text: str) -> str:
        parts = filter(None, _TAG.split(text))
        return " ".join(f"<[{self.added[p]}]>" if p in self.added else literal(p) for p in parts)

    def ended(self, terminal: str, ending: str) -> str:
        """An ending in plain text joins the terminal, or the lexer would read past it."""
        if ending in self.added:
            return f"{terminal} {self.markup(ending)}"
        return self.terminal(f"{terminal} {literal(ending)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def spellable(name: str, pattern: str) -> str:
    if not re.fullmatch(pattern, name):
        refuse(f"the name {brief(name)}")
    return name


def refuse(what: str) -> NoReturn:
    raise RequestError(
        f"the constraint is not supported: this model's form of call cannot be held to {what}",
        param="tools",
    )
