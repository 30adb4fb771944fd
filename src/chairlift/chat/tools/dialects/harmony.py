"""gpt-oss, whose reply is a run of messages, each on a channel:

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from chairlift.chat.tools import display
from chairlift.chat.tools.arguments import spellable
from chairlift.chat.tools.definitions import Schema, Tool
from chairlift.chat.tools.dialect import NAME, Dialect, Function, to_text
from chairlift.chat.tools.history import (
    Messages,
    calls_apart,
    joined,
    reasoning,
    steps,
    with_one_system_message,
    with_reasoning,
)
from chairlift.files.json import parse_json
from chairlift.grammar.json_schema.rules import Rules
from chairlift.grammar.json_schema.scalars import literal
from chairlift.grammar.json_schema.shapes import Node
from chairlift.grammar.json_schema.writer import Writer
from chairlift.text.reasoning import Markers, Thinking

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CALL = f"{_CHANNEL}commentary to="
_HEADER_STARTS = (_START, _CHANNEL, _MESSAGE, "to=")
_LONGEST_HEADER = 512
_RECIPIENT = re.compile(r"(?<!\w)to=([^\s<]+)")


class _Channels(Markers):
    def begin(self, start: str) -> tuple[Thinking, str]:
        """A recipient makes a call on any channel. It is handed on in one form."""
        head = start[:_LONGEST_HEADER].lstrip()
        opened = head.startswith(_HEADER_STARTS)
        if opened and _MESSAGE in head:
            header, _, body = start.partition(_MESSAGE)
            if recipient := _RECIPIENT.search(header):
                return Thinking.NO, f"{_CALL}{recipient[1]}{_MESSAGE}{body}"
            return Thinking.YES if f"{_CHANNEL}analysis" in header else Thinking.NO, body
        possible = opened or any(each.startswith(head) for each in _HEADER_STARTS)
        if possible and len(start) < _LONGEST_HEADER:
            return Thinking.MAYBE, ""
        return Thinking.NO, start


class Harmony(Dialect):
    openings, nesting, closing = (_CALL,), "{", "}"
    markup = (_START, _CHANNEL, _MESSAGE, _END, "<|constrain|>")
    stops = ("<|return|>", "<|call|>")
    markers = _Channels(
        opening=f"{_CHANNEL}analysis{_MESSAGE}",
        closing=_END,
        gap=f"{_START}assistant{_CHANNEL}",
        answer_closing=_END,
        header=_CHANNEL,
        answer=f"final{_MESSAGE}",
    )
    thinks_unasked = True
    efforts = ("low", "medium", "high")

    def taught_by(self, template: str) -> bool:
        return all(sign in template for sign in (_CHANNEL, _MESSAGE, _END))

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        recipient, _, arguments = text.partition(_MESSAGE)
        return [(recipient.removeprefix("functions."), parse_json(arguments))]

    def rule(self, rules: Rules, name: str, arguments: Node) -> str:
        recipient = literal(f"functions.{spellable(name, NAME)} ")
        kind = f"({rules.markup('<|constrain|>')})? {rules.markup(f'json{_MESSAGE}')}"
        return f"{recipient} {kind} {Writer(rules).value(arguments)}"

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        """The template drops later system messages, and all of a message's calls but the first."""
        written: Messages = []
        for message, results, current in steps(with_one_system_message(messages)):
            text, thought = message["content"], reasoning(message)
            if "tool_calls" not in message:
                written.append(with_reasoning(message, "thinking", thought))
                continue
            if current:  # it takes reasoning or text beside a call, and not both
                thought = joined(thought, text)
            elif text:  # it would take this for old reasoning, and drop it
                written.append({"role": "assistant", "content": text})
            calling = {"role": "assistant", "tool_calls": message["tool_calls"]}
            written += calls_apart(with_reasoning(calling, "thinking", thought), results)
        return written

    def shown(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        tools = display.shown(tools, _shows)
        for tool in tools:
            for schema in (tool["function"].get("parameters") or {}).get("properties", {}).values():
                joins_default = schema.get("enum") or schema.get("oneOf")  # to text, as it is
                if joins_default and not isinstance(schema.get("default", ""), str):
                    schema["default"] = to_text(schema["default"])
        return tools


def _shows(name: str, schema: display.Schema) -> bool:
    """Whether the template's TypeScript has all of a parameter."""
    return _is_plain(schema, "description", "default")


def _is_plain(schema: display.Schema, *notes: str) -> bool:
    match schema.get("type"):
        case "string":
            return display.says_only(schema, "enum" if "enum" in schema else "nullable", *notes)
        case "array":
            items = schema.get("items") or {"type": "string"}
            simple = isinstance(items, dict) and display.says_only(items)
            return simple and display.says_only(schema, "items", "nullable", *notes)
        case "object":
            inner = all(map(_is_plain, schema.get("properties", {}).values()))
            return inner and display.says_only(schema, "properties", "required", *notes)
    return display.says_only(schema, *notes)
