"""LFM2: <|tool_call_start|>[f(city='Oslo', days=3), g()]<|tool_call_end|>"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from chairlift.chat.tools.arguments import Arguments, spellable
from chairlift.chat.tools.definitions import Schema
from chairlift.chat.tools.dialect import NAME, Dialect, Function, to_text
from chairlift.chat.tools.dialects.hermes import HERMES
from chairlift.chat.tools.history import (
    Messages,
    as_text,
    functions,
    reasoning,
    steps,
    with_reasoning,
)
from chairlift.chat.tools.literals import Reader
from chairlift.grammar.json_schema.rules import Rules
from chairlift.grammar.json_schema.scalars import Constants, Text, literal
from chairlift.grammar.json_schema.shapes import Node, Shape
from chairlift.text.reasoning import THINK

_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})
_LETTER = r"""([^'\\\x00-\x1f]|\\['"\\nrt])"""


class Lfm2(Dialect):
    openings, closing = ("<|tool_call_start|>",), "<|tool_call_end|>"
    quotes: ClassVar[Mapping[str, str]] = {'"': '"', "'": "'"}
    before, between, after = "[", ", ", "]<|tool_call_end|>"
    markup = (*openings, closing)
    stops = ("<|im_end|>",)
    markers = replace(THINK, margin="")
    thinks_unasked = True

    def taught_by(self, template: str) -> bool:
        signs = ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: [")
        return "<|im_start|>" in template and any(sign in template for sign in signs)

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        reader = _Python(text.removesuffix(self.closing))
        listed = reader.take("[")
        calls = [_call(reader) for _ in reader.items("]")] if listed else [_call(reader)]
        reader.end()
        return calls

    def rule(self, rules: Rules, name: str, arguments: Node) -> str:
        return f'{literal(spellable(name, NAME) + "(")} {_Keywords(rules).rule(arguments)} ")"'

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        """Early templates drop calls, and others write their strings without escapes."""
        written: Messages = []
        for message, results, current in steps(messages):
            calls = [f"{name}({_keywords(given)})" for name, given in functions(message)]
            text, thought = message["content"] + self.written(calls), reasoning(message)
            if thought and current and ".thinking" not in template:
                text = f"{self.markers.opening}{thought}{self.markers.closing}{text}"
            message = with_reasoning(as_text(message, message["role"], text), "thinking", thought)
            written += (message, *results)
        return written


class _Python(Reader):
    brackets = ("[]", "()")


def _call(reader: Reader) -> Function:
    if not (name := reader.match(f"({NAME})?")):  # a system message can ask for JSON instead
        return HERMES.function(reader.value())
    reader.expect("(")
    arguments = {}
    for _ in reader.items(")"):
        key = reader.match(NAME)
        reader.expect("=")
        arguments[key] = reader.value(depth=2)
    return name, arguments


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={_written(value)}" for key, value in arguments.items())


def _written(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value.translate(_ESCAPES)}'"
    return to_text(value) if isinstance(value, dict | list) else str(value)


class _Keywords(Arguments):
    names, around = NAME, ("", "=")

    def shape(self, shape: Shape) -> Iterator[str]:
        """JSON can say everything. Python's own spelling is offered where it is simple."""
        yield from self.json.shape(shape)
        match shape:
            case Constants(values):
                yield self.rules.terminal(" | ".join(literal(_written(v)) for v in values))
            case Text(least, most, ()):
                yield f"/'{_LETTER}{{{least},{'' if most is None else most}}}'/"
