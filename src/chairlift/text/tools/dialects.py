"""The forms in which models write calls, and which one a chat template teaches."""

import json
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

from jinja2 import Environment


@dataclass(frozen=True)
class Dialect:
    opening: str  # empty where a call is bare JSON that fills the whole answer
    closing: str
    arguments_key: str
    listed: bool = False  # one opening, then all calls as a JSON list
    other_openings: tuple[str, ...] = ()

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening, *self.other_openings) if self.opening else ()


HERMES = Dialect("<tool_call>", "</tool_call>", "arguments")
LLAMA3 = Dialect("", "", "parameters")
# The template asks for the special token, but Granite 3.1 spells Hermes' tag in plain text.
GRANITE = Dialect("<|tool_call|>", "", "arguments", listed=True, other_openings=(HERMES.opening,))


@lru_cache(maxsize=16)
def takes_tools(template: str) -> bool:
    """Whether `tools` is a variable there, and not only a word or somebody's field."""
    tokens = [(kind, text) for _, kind, text in Environment().lex(template) if kind != "whitespace"]
    return any(
        token == ("name", "tools") and before[1] != "." for before, token in pairwise(tokens)
    )


def dialect_of(template: str) -> Dialect | None:
    """None where the template has no way with tools that can be parsed."""
    if not takes_tools(template) or "<function=" in template:  # the latter puts XML in the tags
        return None
    if HERMES.opening in template:
        return HERMES
    if GRANITE.opening in template:
        return GRANITE
    return LLAMA3 if "ipython" in template and '"parameters"' in template else None


def to_text(value: Any, allow_nan: bool = True) -> str:
    """JSON as models write it: spaced, and with no letter escaped."""
    return json.dumps(value, allow_nan=allow_nan, ensure_ascii=False)
