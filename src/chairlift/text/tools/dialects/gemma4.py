"""Gemma 4: <|tool_call>call:f{city:<|"|>Oslo<|"|>,days:3}<tool_call|>"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from chairlift.errors import RequestError
from chairlift.text.reasoning import Markers
from chairlift.text.tools.arguments import Arguments, enforcing, repeat
from chairlift.text.tools.definitions import Schema
from chairlift.text.tools.dialect import NAME, Dialect, Function
from chairlift.text.tools.history import Messages, joined, reasoning, steps, with_reasoning
from chairlift.text.tools.literals import Reader
from chairlift.text.tools.rules import Rules, literal, refuse, spellable

_QUOTE, _KEY = '<|"|>', r"""[^\s:,<{}'"][^:,<{}]*"""


class Gemma4(Dialect):
    openings, closing = ("<|tool_call>",), "<tool_call|>"
    quotes: ClassVar[Mapping[str, str]] = {_QUOTE: _QUOTE}
    escapes = False
    between, after = "<tool_call|><|tool_call>", "<tool_call|>"
    markup = (*openings, closing, _QUOTE, "<|channel>", "<channel|>")
    stops = ("<eos>", "<turn|>", "<|tool_response>")  # results continue the model's own turn
    markers = Markers("<|channel>thought", "<channel|>")

    def taught_by(self, template: str) -> bool:
        return "<|tool_call>" in template

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        reader = _Reader(text.removesuffix(self.closing))
        reader.expect("call:")
        function = reader.match(NAME), reader.value()
        reader.end()
        return [function]

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        head = literal(f"call:{spellable(name, NAME)}{{")
        return f'{head} {_Members(rules, schema).rule()} "}}"'

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        """Every version reads `tool_responses`, and ends the turn at any text beside them.

        So such text waits for the turn's answer, or joins the reasoning until there is one.
        """
        written: Messages = []
        for message, results, current in steps(messages):
            if message["role"] == "tool":
                raise RequestError("a tool's result must follow its call", param="messages")
            text, thought = message["content"], reasoning(message)
            last = written[-1] if written and message["role"] == "assistant" else {}
            if "tool_responses" in last and "tool_calls" not in message:
                last["content"] = joined(last["content"], text)
                continue
            if "tool_responses" in last:
                text, last["content"] = joined(last["content"], text), ""
            if results and text and "reasoning" not in template:  # the earliest has no reasoning
                written.append({"role": "assistant", "content": text})
                text = ""
            elif results and current:
                text, thought = "", joined(thought, text)
            written.append(with_reasoning(message | {"content": text}, "reasoning", thought))
            if results:
                responses = [{"name": r["name"], "response": r["content"]} for r in results]
                written[-1]["tool_responses"] = responses
        return written


class _Reader(Reader):
    def string(self) -> str | None:
        return self.until(_QUOTE) if self.take(_QUOTE) else super().string()

    def bare_key(self) -> str:
        return self.match(_KEY).rstrip()


class _Members(Arguments):
    separator = ","

    def order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=str.lower)  # as the template shows them

    def key(self, name: str) -> str:
        bare = re.fullmatch(_KEY, name) and name == name.rstrip()
        return literal(name) if bare else self.value({"const": name})

    def member(self, key: str, value: str) -> str:
        return f'{key} ":" {value}'

    def spellings(self, schema: Any, options: list[Schema]) -> Iterator[str]:
        for option in options:
            if option["type"] == "string":
                text = self.rules.ended(self.unquoted(option, _QUOTE), _QUOTE)
                yield f"{self.rules.markup(_QUOTE)} {text}"
            elif option["type"] == "object":
                yield f'"{{" {self.members(option)} "}}"'
            elif option["type"] == "array":
                yield f'"[" {self._items(option)} "]"'
            else:
                yield self.json(option)

    def _items(self, schema: Schema) -> str:
        enforcing(schema, "items", "minItems", "maxItems")
        more = repeat(schema, "minItems", "maxItems", already=1)
        if isinstance(each := schema.get("items", True), list):
            refuse("a list as items")
        if schema.get("maxItems") == 0:
            return ""
        item = self.value(each)
        rest = "" if more == "{0,0}" else f'("," {item}){more}'
        return f"({item} {rest})" + "?" * (not schema.get("minItems"))


GEMMA4 = Gemma4()
