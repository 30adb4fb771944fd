"""From the text of an answer to what a caller gets: its content, and its calls."""

import json
from collections.abc import Mapping

from chairlift.chat.tools.parser import CallParser
from chairlift.grammar.json_schema.repeats import Repeats, without_repeats
from chairlift.grammar.json_schema.shapes import Node
from chairlift.request import ToolCall

Sets = Mapping[str | None, Node]  # of the schemas that have any, by tool. None is the answer's


class AnswerReader:
    """Takes calls out of one choice's text as it streams, and any item that a set has already."""

    def __init__(self, parser: CallParser | None, sets: Sets) -> None:
        self.spans: list[range] | None = None  # where in the answer the last content is from
        self._parser, self._sets = parser, sets
        self._repeats = Repeats(sets[None]) if None in sets else None

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        calls, spans = [], None
        if self._parser:
            text, found = self._parser.push(text, last)
            spans = self._parser.spans
            for name, arguments in found:
                arguments = without_repeats(self._sets.get(name), arguments)
                calls.append(ToolCall(name, json.loads(arguments)))
        if self._repeats:
            text = self._repeats.push(text, last, spans)
            spans = self._repeats.spans
        self.spans = spans
        return text, calls
