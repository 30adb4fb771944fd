"""What a reply is made of. A whole choice is read as one large delta, so both say the same."""

from typing import NamedTuple

from chairlift.chat.tools.dialect import to_text
from chairlift.request import Choice


class Reasoning(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str


class Call(NamedTuple):
    """It comes whole, since text that does not parse as a call has to stay text."""

    id: str
    name: str
    arguments: str  # a JSON object


class Finished(NamedTuple):
    reason: str  # stop, length or tool_calls
    stop: str | None  # the stop string that was met


Event = Reasoning | Text | Call | Finished


class EventReader:
    def __init__(self, include_reasoning: bool) -> None:
        self._include_reasoning = include_reasoning
        self._called: set[int] = set()  # the choices that have made a call

    def read(self, index: int, delta: Choice) -> list[Event]:
        events: list[Event] = []
        if delta.reasoning and self._include_reasoning:
            events.append(Reasoning(delta.reasoning))
        if delta.text:
            events.append(Text(delta.text))
        for call in delta.tool_calls:
            events.append(Call(call.id, call.name, to_text(call.arguments)))
            self._called.add(index)
        if reason := delta.finish_reason:
            reason = "tool_calls" if reason == "stop" and index in self._called else reason
            stop = delta.stop_reason
            events.append(Finished(reason, stop if isinstance(stop, str) else None))
        return events
