"""Gemma 4: <|tool_call>call:f{city:<|"|>Oslo<|"|>,days:3}<tool_call|>"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, ClassVar

from chairlift.chat.tools import display
from chairlift.chat.tools.arguments import Arguments, spellable
from chairlift.chat.tools.definitions import Schema, Tool
from chairlift.chat.tools.dialect import NAME, Dialect, Function
from chairlift.chat.tools.history import Messages, joined, reasoning, steps, with_reasoning
from chairlift.chat.tools.literals import Reader
from chairlift.grammar.json_schema.rules import Rules
from chairlift.grammar.json_schema.scalars import Text, literal
from chairlift.grammar.json_schema.shapes import Entry, Node
from chairlift.text.reasoning import Markers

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

    def rule(self, rules: Rules, name: str, arguments: Node) -> str:
        head = literal(f"call:{spellable(name, NAME)}{{")
        return f'{head} {_Members(rules).rule(arguments)} "}}"'

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        """Every version reads `tool_responses`, and ends the turn at any text beside them.

        So such text waits for the turn's answer, or joins the reasoning until there is one.
        """
        written: Messages = []
        for message, results, current in steps(messages):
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

    def shown(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        return display.shown(tools, _shows)


def _shows(name: str, schema: display.Schema) -> bool:
    """Whether the template's declaration has all of a parameter."""
    notes = ("description", "nullable")
    if name in (*notes, "type", "properties", "required"):  # which it takes for keywords
        return False
    match schema.get("type"):
        case "string":
            return display.says_only(schema, "enum", *notes)
        case "array":
            items = schema.get("items")
            inner = items.get("properties", {}) if isinstance(items, dict) else {}
            return all(starmap(_shows, inner.items())) and display.says_only(
                schema, "items", *notes
            )
        case "object":
            inner = all(starmap(_shows, schema.get("properties", {}).items()))
            return inner and display.says_only(schema, "properties", "required", *notes)
    return display.says_only(schema, *notes)


class _Reader(Reader):
    def string(self) -> str | None:
        return self.until(_QUOTE) if self.take(_QUOTE) else super().string()

    def bare_key(self) -> str:
        return self.match(_KEY).rstrip()


class _Members(Arguments):
    separator, around = ",", ("", ":")
    names = _KEY + r"(?<!\s)"

    def order(self, entries: Iterable[Entry]) -> list[Entry]:
        """As the template shows them."""
        return sorted(entries, key=lambda e: e.key.lower() if isinstance(e.key, str) else "~")

    def key(self, key: str | Text) -> str | None:
        if (bare := super().key(key)) or isinstance(key, Text):
            return bare
        return next((f'{quoted} ":"' for quoted in self.constants([key])), None)

    def text(self, text: Text) -> Iterator[str]:
        return self._quoted(self.unquoted(text, _QUOTE, _QUOTE))

    def constants(self, values: list[Any]) -> Iterator[str]:
        yield from self._quoted(self.listed(values, _QUOTE, _QUOTE))
        if others := [value for value in values if not isinstance(value, str)]:
            yield from super().constants(others)

    def _quoted(self, ended: Iterator[str]) -> Iterator[str]:
        return (f"{self.rules.markup(_QUOTE)} {each}" for each in ended)
