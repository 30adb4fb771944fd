"""Hermes, Qwen 2.5 and 3, Granite 4: <tool_call>{"name": "f", "arguments": {...}}</tool_call>"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from chairlift.chat.tools.definitions import Schema
from chairlift.chat.tools.dialect import Dialect, Function, to_text
from chairlift.chat.tools.history import Message, Messages, as_text, functions, joined
from chairlift.files.json import parse_json
from chairlift.grammar.json_schema.rules import Rules
from chairlift.grammar.json_schema.scalars import literal
from chairlift.grammar.json_schema.shapes import Node
from chairlift.grammar.json_schema.writer import Writer

_START = re.compile(r"[^; \t\r\n]")


class Hermes(Dialect):
    openings: tuple[str, ...] = ("<tool_call>",)
    closing = "</tool_call>"
    before, after = "\n", "\n</tool_call>"
    between: str | None = "\n</tool_call>\n<tool_call>\n"
    signs: tuple[str, ...] = openings
    arguments_key = "arguments"

    def taught_by(self, template: str) -> bool:
        in_xml = "<function=" in template or "<arg_key>" in template  # inside the same tags
        return all(sign in template for sign in self.signs) and not in_xml

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        for value in _each_value(text.removesuffix(self.closing)):
            listed = isinstance(value, list) and self.openings  # as SmolLM2 was taught
            yield from map(self.function, value if listed else [value])

    def bare_openings(self, name: str) -> Iterable[str]:
        return [f'{{"name":{space}{to_text(name)},{space}"arguments"' for space in ("", " ")]

    def function(self, call: Any) -> Function:
        # Outside tags, JSON with only a name is more likely an answer than a call.
        implied: Any = {} if self.openings else None
        arguments = call.get("arguments", call.get("parameters", implied))
        if isinstance(arguments, str):  # as OpenAI's API spells them, and so Granite 4 at times
            arguments = parse_json(arguments)
        return call["name"], arguments

    def rule(self, rules: Rules, name: str, arguments: Node) -> str:
        head = f'{{"name": {to_text(name)}, "{self.arguments_key}": '
        return f'{literal(head)} {Writer(rules).value(arguments)} "}}"'

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        return messages if "tool_calls" in template else HERMES.spelled_out(messages)

    @property
    def example(self) -> str:
        return self.written(['{"name": "...", "arguments": {...}}'])

    def with_calls(self, message: Message) -> str:
        calls = [to_text({"name": name, "arguments": given}) for name, given in functions(message)]
        gap = "" if message["content"].endswith("\n") else "\n"
        return joined(message["content"], self.written(calls), gap=gap)

    def spelled_out(self, messages: Messages) -> Messages:
        """Earlier calls and their results as plain text."""
        plain: Messages = []
        for message in messages:
            role, text = message["role"], self.with_calls(message)
            if role == "tool":
                role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
                if plain and plain[-1]["role"] == "user":  # some templates need roles to alternate
                    text = joined(plain.pop()["content"], text, gap="\n")
            plain.append(as_text(message, role, text))
        return plain


def _each_value(text: str) -> Iterator[Any]:
    end = 0
    while start := _START.search(text, end):
        end = json.JSONDecoder().raw_decode(text, start.start())[1]
        yield parse_json(text[start.start() : end])


HERMES = Hermes()
