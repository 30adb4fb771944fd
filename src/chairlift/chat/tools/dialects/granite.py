"""Granite 3: <|tool_call|>[{"name": "f", "arguments": {...}}, ...]"""

from typing import Any

from chairlift.chat.tools.dialects.listed import Listed
from chairlift.chat.tools.history import Messages, with_notice
from chairlift.text.reasoning import Markers, Thinking

_RESPONSE = "<response>"


class _Response(Markers):
    """When Granite 3.3 has reasoned, it puts tags around its answer too."""

    def begin(self, start: str) -> tuple[Thinking, str]:
        if start.lstrip().startswith(_RESPONSE):
            return Thinking.NO, start.partition(_RESPONSE)[2]
        if _RESPONSE.startswith(start.lstrip()):
            return Thinking.MAYBE, ""
        return super().begin(start)


_MARKERS = _Response("<think>", "</think>", gap=_RESPONSE, answer_closing="</response>")


class Granite(Listed):
    # The template asks for the special token, but Granite 3.1 spells Hermes' tag in plain text.
    openings = ("<|tool_call|>", "<tool_call>")
    trailer = "</tool_call>"
    signs = openings[:1]

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        if "tool_calls" not in template:
            messages = self.as_turns(messages)
        if tools and messages[0]["role"] == "system":  # it replaces the template's own
            return with_notice(messages, f"To call tools, answer in this form:\n{self.example}")
        return messages

    def markers_in(self, template: str, asked_to_think: bool) -> Markers:
        return _MARKERS if asked_to_think and _RESPONSE in template else self.markers
