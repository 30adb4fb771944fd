"""What is to follow a prompt: perhaps reasoning, and then an answer or calls."""

from collections.abc import Mapping
from dataclasses import dataclass

from chairlift.errors import RequestError
from chairlift.request import SamplingParams
from chairlift.text.grammar import answer_rule
from chairlift.text.lark import nested_rule
from chairlift.text.reasoning import THINK, Markers, Thinking
from chairlift.text.tools.calling import NO_CALLS, Calling
from chairlift.text.tools.dialect import Dialect
from chairlift.text.tools.dialects import FALLBACK
from chairlift.text.tools.grammar import PROSE, reply_grammar
from chairlift.text.tools.parser import CallParser


@dataclass(frozen=True)
class ReplyForm:
    """The defaults are those of a raw prompt."""

    dialect: Dialect = FALLBACK
    markers: Markers = THINK
    reasons: bool = False  # whether the model knows those markers
    thinking: Thinking = Thinking.NO  # at the end of the prompt
    continued: bool = False  # the answer has begun in the prompt
    calling: Calling = NO_CALLS
    turn_ids: frozenset[int] = frozenset()  # the tokens between two turns, which end an answer

    def parser(self) -> CallParser | None:
        tools, _, several = self.calling
        return CallParser(self.dialect, tools, several) if tools else None

    def grammar(self, params: SamplingParams, added: Mapping[str, int]) -> str | None:
        """In Lark. None where the answer and any calls are free."""
        tools, forced, several = self.calling
        if forced and params.ignore_eos:
            raise RequestError(
                "ignore_eos cannot be used with a forced tool call", param="ignore_eos"
            )
        if forced and params.grammar:
            raise RequestError("grammar cannot be used together with these tools", param="grammar")
        strict = any(tool["function"].get("strict") for tool in tools) and not params.ignore_eos
        answer = nested_rule(params.grammar) if params.grammar else answer_rule(params)
        if not (forced or strict or answer):
            return None
        dialect = FALLBACK if self.continued and not tools else self.dialect  # past its header
        return reply_grammar(dialect, added, None if forced else answer or PROSE, tools, several)


RAW = ReplyForm()
