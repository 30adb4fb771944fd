"""What there is to know about one family's way with calls and reasoning."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from chairlift.chat.tools.definitions import Schema, Tool
from chairlift.chat.tools.history import Messages
from chairlift.grammar.json_schema.rules import Rules
from chairlift.grammar.json_schema.shapes import Node
from chairlift.text.reasoning import THINK, Markers

Function = tuple[str, Any]  # a name and its arguments

NAME = r"""[^\s<>(){}\[\]'"=,]{1,256}"""  # a name that needs no quotes


class Dialect(ABC):
    # Where calls are in an answer.
    openings: tuple[str, ...] = ()  # with none, calls fill the whole answer
    first = ""  # if set, an opening counts only before this character
    closing = ""
    bare_anywhere = False  # or a bare opening counts only at the start of an answer
    trailer = ""  # which may follow a call's closing, and is then part of the call
    nesting = ""  # if set, each of these takes one more closing
    quotes: ClassVar[Mapping[str, str]] = {'"': '"'}  # no closing counts between these pairs
    escapes = True  # whether a backslash hides a quote

    # What is written after the opening, between two calls and after the last.
    before = ""
    between: str | None = None  # None where a turn has one call
    after = ""

    markup: tuple[str, ...] = ()  # tokens that reach the parsers even where they are special
    stops: tuple[str, ...] = ()  # tokens that end an answer, whichever of them a config lists
    markers: Markers = THINK
    thinks_unasked = False  # the template has no say in whether the model reasons
    efforts: tuple[str, ...] = ()  # those that the model knows, where the template names none
    lists_tools = False  # `history` puts them into a message, and the template has no `tools`

    @abstractmethod
    def taught_by(self, template: str) -> bool: ...

    @abstractmethod
    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        """The calls between an opening and its closing. Raises ValueError for anything else."""

    @abstractmethod
    def rule(self, rules: Rules, name: str, arguments: Node) -> str:
        """The grammar of one call to one function."""

    @abstractmethod
    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        """The messages in a form of which the template leaves nothing out."""

    def shown(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """The tools in the form that the template needs."""
        return tools

    def markers_in(self, template: str, asked_to_think: bool) -> Markers:
        return self.markers

    def bare_openings(self, name: str) -> Iterable[str]:
        """How a call of this function starts where the model has left its opening out."""
        return ()

    def written(self, calls: Sequence[str]) -> str:
        inner = (self.between or "").join(calls)
        return f"{self.openings[0]}{self.before}{inner}{self.after}" if calls else ""


def to_text(value: Any, allow_nan: bool = True) -> str:
    """JSON as models write it: spaced, and with no letter escaped."""
    return json.dumps(value, allow_nan=allow_nan, ensure_ascii=False)
