"""What several families share: an opening, and then one JSON list of calls."""

from collections.abc import Iterable, Mapping

from chairlift.chat.tools.definitions import Schema
from chairlift.chat.tools.dialect import Function
from chairlift.chat.tools.dialects.hermes import Hermes
from chairlift.chat.tools.history import Messages, as_text
from chairlift.files.json import parse_json


class Listed(Hermes):
    first, nesting, closing = "[", "[", "]"
    before, between, after = "[", ", ", "]"

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        return map(self.function, parse_json(text))

    def bare_openings(self, name: str) -> Iterable[str]:
        return [f"[{opening}" for opening in super().bare_openings(name)]

    def as_turns(self, messages: Messages) -> Messages:
        """For a template that writes any role and its text, and knows nothing of calls."""
        roles = ("tool_response" if m["role"] == "tool" else m["role"] for m in messages)
        return list(map(as_text, messages, roles, map(self.with_calls, messages)))
