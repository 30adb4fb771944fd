"""Mistral's two forms:

[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]    7B v0.3, Nemo, Small 3 and 3.1
[TOOL_CALLS]f[ARGS]{...}[TOOL_CALLS]g[ARGS]{...}        Small 3.2, Devstral and Ministral 3
"""

import re
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from chairlift.chat.tools.arguments import spellable
from chairlift.chat.tools.definitions import Schema
from chairlift.chat.tools.dialect import NAME, Dialect, Function
from chairlift.chat.tools.dialects.listed import Listed
from chairlift.chat.tools.history import Message, Messages, joined, steps
from chairlift.files.json import parse_json
from chairlift.grammar.json_schema.rules import Rules
from chairlift.grammar.json_schema.scalars import literal
from chairlift.grammar.json_schema.shapes import Node
from chairlift.grammar.json_schema.writer import Writer
from chairlift.text.reasoning import Markers

_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_CALL = re.compile(rf"\s*({NAME})(?:{re.escape(_ID)}\w*)?\s*(?:{re.escape(_ARGS)})?(.*)", re.S)
_THINK = Markers("[THINK]", "[/THINK]")


class _Named(Dialect):
    openings, nesting, closing = (_CALLS,), "{", "}"
    between = _CALLS
    markup = (_CALLS, _ID, _ARGS, _THINK.opening, _THINK.closing)
    markers = _THINK

    def taught_by(self, template: str) -> bool:
        return _CALLS in template and _ARGS in template

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        if not (call := _CALL.fullmatch(text)):
            raise ValueError("it has no name")
        return [(call[1], parse_json(call[2]))]

    def rule(self, rules: Rules, name: str, arguments: Node) -> str:
        identity = f"({rules.markup(_ID)} /[A-Za-z0-9]{{9}}/)?"
        head = f"{literal(spellable(name, NAME))} {identity} {rules.markup(_ARGS)}"
        return f"{head} {Writer(rules).value(arguments)}"

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        return _alternating(_numbered(messages), keeps_text=_ID not in template)


class _Listed(Listed):
    openings = markup = signs = (_CALLS,)

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        return _alternating(_numbered(messages), keeps_text=False)


def _numbered(messages: Messages) -> Messages:
    """The templates refuse an id that is not nine characters long."""
    ids = (f"call{number:05}" for number in count(1))
    written: Messages = []
    for message, results, _ in steps(messages):
        if "tool_calls" in message:
            old = [call.get("id") for call in message["tool_calls"]]
            calls = [call | {"id": next(ids)} for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
            for place, result in enumerate(results):
                given = result.get("tool_call_id")
                index = old.index(given) if given and given in old else min(place, len(old) - 1)
                results[place] = result | {"tool_call_id": calls[index]["id"]}
        written += (message, *results)
    return written


def _alternating(messages: Messages, keeps_text: bool) -> Messages:
    """The templates count on exactly one answer without calls between two questions.

    So text that comes before more calls waits: for those calls if the template `keeps_text` beside
    them, and else for the answer. The models of such templates have never seen text there.
    """
    written: Messages = []
    waiting: list[str] = []
    answer: Message | None = None  # the latest, while it may yet be the turn's last
    for message in messages:
        if message["role"] == "assistant":
            waiting.append(message["content"])
            answer = None if "tool_calls" in message else message
            if not answer:
                text, waiting = (joined(*waiting), []) if keeps_text else ("", waiting)
                written.append(message | {"content": text})
            continue
        calling = written and (written[-1]["role"] == "tool" or "tool_calls" in written[-1])
        if answer or (calling and message["role"] != "tool"):
            written.append({"role": "assistant", "content": joined(*waiting) or " "})
            waiting, answer = [], None
        written.append(message)
    return [*written, answer | {"content": joined(*waiting) or " "}] if answer else written


MISTRAL = (_Named(), _Listed())
