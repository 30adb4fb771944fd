"""From a chat request to the engine's job: the prompt, and the grammar of the reply."""

from typing import Any

from chairlift.chat.request import ChatRequest
from chairlift.engine.intake import Intake
from chairlift.engine.job import Job
from chairlift.errors import RequestError
from chairlift.request import altered
from chairlift.text.grammar import answer_rule
from chairlift.text.lark import nested_rule
from chairlift.text.messages import normalise
from chairlift.text.tools.dialects import FALLBACK, dialect_of
from chairlift.text.tools.grammar import PROSE, reply_grammar
from chairlift.text.tools.prompt import announce_tools

_THINKING_TOKENS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048}


class ChatPrompt:
    """`dialect` is the form in which calls will come back."""

    def __init__(self, intake: Intake, request: ChatRequest) -> None:
        self._intake, self._request = intake, request
        self._messages = request.messages
        if not self._messages:
            raise RequestError("the conversation has no content", param="messages")
        tools = request.tools if request.calling.tools else ()
        variables: dict[str, Any] = {"tools": tools or None, **request.variables}
        taught = dialect_of(intake.model.template.source(variables))
        if tools and taught is None:
            self._messages = announce_tools(FALLBACK.spelled_out(normalise(self._messages)), tools)
            variables["tools"] = None
        self.dialect = taught or FALLBACK
        self._told = self.dialect.variables(request.effort) if request.effort else {}
        self._variables = self._told | variables

    def tokens(self) -> list[int]:
        """Those of `job`, whether or not they fit the context."""
        if self._request.params.truncate_prompt_tokens:
            return self.job().prompt
        return self._intake.tokenize(self._messages, self._variables)

    def job(self) -> Job:
        params, effort = self._request.params, self._request.effort
        told_in_words = effort in self._told.values()
        if effort and params.thinking_token_budget is None and not told_in_words:
            params = altered(params, thinking_token_budget=_THINKING_TOKENS.get(effort))
        job = self._intake.job(self._messages, params, self._variables, self._grammar())
        job.structured |= self._request.calling.forced
        return job

    def _grammar(self) -> str | None:
        """None where calls are free, which leaves any constraint to the request's parameters."""
        params, (tools, forced, several) = self._request.params, self._request.calling
        if forced and params.ignore_eos:
            raise RequestError(
                "ignore_eos cannot be used with a forced tool call", param="ignore_eos"
            )
        strict = any(tool["function"].get("strict") for tool in tools) and not params.ignore_eos
        answer = None
        if tools:
            answer = nested_rule(params.grammar) if params.grammar else answer_rule(params)
        if not (forced or strict or answer):
            return None
        added = self._intake.model.tokenizer.added
        return reply_grammar(
            self.dialect, added, None if forced else answer or PROSE, tools, several
        )
