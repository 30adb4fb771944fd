"""Phi-4-mini: <|tool_call|>[{"name": "f", "arguments": {...}}, ...]<|/tool_call|>"""

from collections.abc import Sequence
from typing import Any

from chairlift.chat.tools.definitions import checked_tools
from chairlift.chat.tools.dialect import to_text
from chairlift.chat.tools.dialects.listed import Listed
from chairlift.chat.tools.history import Messages, with_one_system_message

_SYSTEM = "You are a helpful assistant with some tools."  # as in its makers' example


class Phi4(Listed):
    openings, trailer = ("<|tool_call|>",), "<|/tool_call|>"
    markup = (*openings, trailer)
    signs = ("<|tool|>", "<|/tool|>")
    lists_tools = True

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        """The template takes the tools as JSON, in a field of the system message."""
        messages = self.as_turns(messages)
        if not tools:
            return messages
        first, *rest = messages = with_one_system_message(messages)
        if first["role"] != "system":
            first, rest = {"role": "system", "content": _SYSTEM}, messages
        listing = to_text([tool["function"] for tool in checked_tools(tools)])
        return [first | {"tools": listing}, *rest]

    def written(self, calls: Sequence[str]) -> str:
        return super().written(calls) + self.trailer if calls else ""
