"""Granite 3: <|tool_call|>[{"name": "f", "arguments": {...}}, ...]"""

from collections.abc import Iterable, Mapping
from typing import Any

from chairlift.files.json import parse_json
from chairlift.text.tools.definitions import Schema
from chairlift.text.tools.dialect import Function
from chairlift.text.tools.dialects.hermes import Hermes
from chairlift.text.tools.history import Message, Messages, as_text, with_notice


class Granite(Hermes):
    # The template asks for the special token, but Granite 3.1 spells Hermes' tag in plain text.
    openings = ("<|tool_call|>", "<tool_call>")
    first, nesting, closing = "[", "[", "]"
    before, between, after = "[", ", ", "]"
    signs = openings[:1]

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        return map(self.function, parse_json(text))

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        if "tool_calls" not in template:
            messages = [as_text(m, _role(m), self.with_calls(m)) for m in messages]
        if tools and messages[0]["role"] == "system":  # it replaces the template's own
            return with_notice(messages, f"To call tools, answer in this form:\n{self.example}")
        return messages


def _role(message: Message) -> str:
    return "tool_response" if message["role"] == "tool" else message["role"]


GRANITE = Granite()
