"""What is to follow a prompt: perhaps reasoning, and then an answer or calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from chairlift.chat.answer import AnswerReader, Sets
from chairlift.chat.tools.calling import NO_CALLS, Calling
from chairlift.chat.tools.definitions import Tool, parameters
from chairlift.chat.tools.dialect import Dialect, to_text
from chairlift.chat.tools.dialects import FALLBACK
from chairlift.chat.tools.grammar import PROSE, reply_grammar
from chairlift.chat.tools.parser import CallParser
from chairlift.errors import RequestError, brief
from chairlift.grammar.constraints import answer_rule, nested_rule
from chairlift.grammar.json_schema.repeats import sets_of
from chairlift.grammar.json_schema.validation import violation
from chairlift.request import CONSTRAINTS, Choice, SamplingParams
from chairlift.text.reasoning import THINK, Markers, ReasoningSplitter, Thinking


@dataclass(frozen=True)
class ReplyForm:
    """The defaults are those of a raw prompt."""

    dialect: Dialect = FALLBACK
    markers: Markers = THINK
    reasons: bool = False  # whether the model knows those markers
    thinking: Thinking = Thinking.NO  # at the end of the prompt
    continued: bool = False  # the answer has begun in the prompt
    calling: Calling = NO_CALLS
    turn_marks: tuple[str, str] = ("", "")  # what the template writes between turns, and within one

    def sets(self, params: SamplingParams) -> Sets:
        schemas: dict[str | None, Any] = {None: params.json_schema}
        for name, tool in self._strict_tools.items():
            schemas[name] = parameters(tool)
        return {name: root for name, schema in schemas.items() if (root := sets_of(schema))}

    def splitter(self, params: SamplingParams) -> ReasoningSplitter:
        return ReasoningSplitter(self.thinking, self.markers, self.constrains(params))

    def reader(self, params: SamplingParams, sets: Sets) -> AnswerReader | None:
        """None where the content is the answer as it stands."""
        tools, _, several = self.calling
        if not tools:
            return AnswerReader(None, sets) if sets else None
        bare = not self.constrains(params)  # or an answer in its format could pass for a call
        return AnswerReader(CallParser(self.dialect, tools, several, bare), sets)

    def constrains(self, params: SamplingParams) -> bool:
        """Whether all of the reply has a form, so that none of it is free text."""
        return self.calling.forced or any(getattr(params, name) is not None for name in CONSTRAINTS)

    def promises(self, params: SamplingParams) -> bool:
        """Whether the answer or a call has to meet a schema."""
        return params.json_schema is not None or bool(self._strict_tools)

    def flaw_in(self, choice: Choice, answer: str, schema: Any) -> str | None:
        """How a finished reply breaks its promises, in words. Being cut off is no flaw."""
        strict = self._strict_tools
        for call in (call for call in choice.tool_calls if call.name in strict):
            if broken := violation(parameters(strict[call.name]), to_text(call.arguments)):
                return f"the call to {brief(call.name)} does not meet its schema: {broken}"
        if choice.tool_calls or choice.finish_reason != "stop":
            return None
        if self.calling.forced:
            return f"the model had to call a tool, and wrote no whole call: {brief(answer)}"
        if schema is not None and (broken := violation(schema, answer)):
            return f"the answer does not meet its schema: {broken}"
        return None

    @property
    def _strict_tools(self) -> dict[str, Tool]:
        tools, forced, _ = self.calling
        return {t["function"]["name"]: t for t in tools if forced or t["function"].get("strict")}

    def grammar(self, params: SamplingParams, added: Mapping[str, int]) -> str | None:
        """In Lark. None where the answer and any calls are free."""
        tools, forced, several = self.calling
        if forced and params.ignore_eos:
            raise RequestError(
                "ignore_eos cannot be used with a forced tool call", param="ignore_eos"
            )
        if forced and params.grammar:
            raise RequestError("grammar cannot be used together with these tools", param="grammar")
        strict = bool(self._strict_tools) and not params.ignore_eos
        answer = nested_rule(params.grammar) if params.grammar else answer_rule(params)
        if not (forced or strict or answer):
            return None
        dialect = FALLBACK if self.continued and not tools else self.dialect  # past its header
        return reply_grammar(dialect, added, None if forced else answer or PROSE, tools, several)


RAW = ReplyForm()
