"""Whole turns from the loose items and blocks in which some APIs send a conversation."""

from dataclasses import dataclass, field
from typing import Any

from chairlift.chat.gallery import BLIND, Gallery, Viewer
from chairlift.chat.parts import PartReader, refuse_unread
from chairlift.chat.tools.history import Message, Messages, joined

_LONGEST_NAME = 256  # characters that are repeated for each of a call's results


@dataclass
class _Turn:
    role: str
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Message] = field(default_factory=list)
    results: list["_Turn"] = field(default_factory=list)  # which follow it straight away
    call_id: str | None = None  # of the call that it is the result of

    def messages(self) -> Messages:
        message: Message = {"role": self.role, "content": joined(*self.text)}
        if self.calls:
            message["tool_calls"] = self.calls
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        if reasoning := joined(*self.reasoning):
            message["reasoning"] = reasoning
        return [message, *(each for result in self.results for each in result.messages())]


class Transcript:
    """Neighbours of one role become one turn: split turns teach a model to stop before a call."""

    def __init__(self, viewer: Viewer = BLIND) -> None:
        self._gallery = Gallery(viewer)
        self._turns: list[_Turn] = []
        self._readers: list[tuple[str, PartReader | None]] = []
        self._assistant: _Turn | None = None  # its last turn
        self._over = False  # whether that turn's results have ended it
        self._callers: dict[str, tuple[_Turn, str]] = {}  # each call's turn and function, by id
        self._waiting: dict[str, str] = {}  # the last turn's calls that have no result yet

    @property
    def answered(self) -> bool:
        return self._assistant is not None

    def reader(self, where: str) -> PartReader:
        return PartReader(where, self._gallery)

    def say(self, role: str, text: str, reader: PartReader | None = None) -> None:
        """`reader` has read the text from a message's parts, and knows what it left out."""
        self._turn(role).text.append(text)
        self._readers.append((role, reader))

    def instruct(self, text: str, reader: PartReader | None = None) -> None:
        """A late instruction stays where it is, as part of what the model is to answer.

        Many templates refuse it as a turn, and at the front it would spoil the cached prefix.
        """
        last = self._turns[-1] if self._turns else self._turn("system")
        if last.role == "assistant":
            last = last.results[-1] if last.results else self._turn("user")
        last.text.append(text)
        self._readers.append(("system", reader))

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def call(self, identity: str, name: str, arguments: Any) -> None:
        turn, function = self._turn("assistant"), {"name": name, "arguments": arguments}
        turn.calls.append({"id": identity, "type": "function", "function": function})
        self._readers.append(("assistant", None))
        self._callers[identity] = turn, name
        self._waiting[identity] = name

    def result(self, identity: str, text: str, hosted: bool = False) -> None:
        """A `hosted` tool was run by a provider, in the middle of a turn that may go on.

        Templates match a result to a call of the turn before it, so a later one is told in words.
        """
        turn, name = self._callers.get(identity, (self._assistant, ""))
        result = _Turn("tool", [text], call_id=identity)
        if turn is not self._assistant:
            return self._report(name, text)
        self._readers.append(("tool", None))
        if turn and (name or (turn.calls and turn is self._turns[-1])):
            turn.results.append(result)
            self._waiting.pop(identity, None)
            self._over = self._over or not (hosted and self._waiting)
        else:  # the client has dropped its call
            self._turns.append(result)

    def result_of(self, name: str, text: str) -> None:
        """One that has no call's id, and perhaps no name."""
        identity, called = next(iter(self._waiting.items()), (None, None))
        if identity is not None and name in ("", called):
            self.result(identity, text)
        else:
            self._report(name, text)

    def messages(self) -> Messages:
        refuse_unread(self._readers)
        messages = (message for turn in self._turns for message in turn.messages())
        return [m | {"content": self._gallery.as_parts(m["content"])} for m in messages]

    def _report(self, name: str, text: str) -> None:
        if not self._turns or self._turns[-1].role == "system":
            self._turn("user")
        self.instruct(f"A result from {name[:_LONGEST_NAME] or 'a tool'}:\n{text}")
        self._readers.append(("tool", None))

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role or (role == "assistant" and self._over):
            self._turns.append(_Turn(role))
            if role == "assistant":
                self._assistant, self._over, self._waiting = self._turns[-1], False, {}
        return self._turns[-1]
