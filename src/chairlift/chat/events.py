"""What a reply is made of. A whole choice is read as one large delta, so both say the same."""

import secrets
from typing import NamedTuple

from chairlift.chat.prompt import ChatPrompt
from chairlift.chat.request import ChatRequest
from chairlift.engine.intake import Intake
from chairlift.request import Choice
from chairlift.text.tools.parser import CallParser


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


class Turn:
    """The assistant's next turn: a job for the engine, and a reader of what that writes."""

    def __init__(self, intake: Intake, request: ChatRequest) -> None:
        prompt, calling = ChatPrompt(intake, request), request.calling
        self.job = prompt.job()
        self._include_reasoning = request.include_reasoning
        self._parsers = [
            CallParser(prompt.dialect, calling.tools, calling.several)
            for _ in range(request.params.n if calling.tools else 0)
        ]

    def spans(self, index: int) -> list[range] | None:
        """Where in the answer the last `Text` is from. None if no calls are taken out of it."""
        return self._parsers[index].spans if self._parsers else None

    def read(self, index: int, delta: Choice) -> list[Event]:
        events: list[Event] = []
        text, reason = delta.text, delta.finish_reason
        if delta.reasoning and self._include_reasoning:
            events.append(Reasoning(delta.reasoning))
        calls = []
        if self._parsers:
            parser = self._parsers[index]
            text, found = parser.push(text, last=reason is not None)
            calls = [Call(secrets.token_hex(12), *call) for call in found]
            reason = "tool_calls" if reason == "stop" and parser.count else reason
        if text:
            events.append(Text(text))
        events += calls
        if reason:
            stop = delta.stop_reason
            events.append(Finished(reason, stop if isinstance(stop, str) else None))
        return events
