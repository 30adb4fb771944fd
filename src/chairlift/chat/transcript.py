"""Whole turns from the loose items and blocks in which some APIs send a conversation."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from chairlift.text.tools.history import Message, Messages, joined


@dataclass
class _Turn:
    role: str
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=lambda: defaultdict(list))

    def message(self) -> Message:
        message = {"role": self.role, "content": joined(*self.text), **self.fields}
        if reasoning := joined(*self.reasoning):
            message["reasoning"] = message["reasoning_content"] = reasoning
        return message


class Transcript:
    """Neighbours of one role become one turn: split turns teach a model to stop before a call."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: str, text: str) -> None:
        self._turn(role).text.append(text)

    def instruct(self, text: str) -> None:
        """A late instruction stays where it is, as part of what the model is to answer.

        Many templates refuse it as a turn, and at the front it would spoil the cached prefix.
        """
        last = self._turns[-1].role if self._turns else "system"
        self.say("user" if last == "assistant" else last, text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def call(self, identity: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": identity, "type": "function", "function": function}
        self._turn("assistant").fields["tool_calls"].append(call)

    def result(self, identity: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], fields={"tool_call_id": identity}))

    def messages(self) -> Messages:
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
