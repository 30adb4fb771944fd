"""/v1/chat/completions"""

import secrets
from collections.abc import Sequence

from chairlift.engine.intake import Intake
from chairlift.engine.job import Job
from chairlift.errors import RequestError, brief
from chairlift.protocol.exchange import Exchange
from chairlift.protocol.sampling import sampling_params
from chairlift.protocol.schemas import ChatBody, Object, TokenizeBody
from chairlift.request import Choice, SamplingParams
from chairlift.text.chat import ChatTemplate, normalise
from chairlift.text.grammar import answer_rule
from chairlift.text.tools.definitions import Tool, checked_tools
from chairlift.text.tools.dialect import Dialect
from chairlift.text.tools.dialects import FALLBACK, dialect_of
from chairlift.text.tools.grammar import PROSE, reply_grammar
from chairlift.text.tools.parser import CallParser
from chairlift.text.tools.prompt import announce_tools

_THINKING_TOKENS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048}


def conversation(
    template: ChatTemplate, body: ChatBody | TokenizeBody, tools: Sequence[Tool]
) -> tuple[list[Object], Object, Dialect]:
    """The messages and variables to render, and the form in which calls will come back."""
    messages = body.messages or []
    variables: Object = {
        "add_generation_prompt": body.add_generation_prompt,
        "tools": tools or None,
    }
    variables |= body.chat_template_kwargs or {}
    dialect = dialect_of(template.source(variables))
    if tools and dialect is None:
        messages = announce_tools(FALLBACK.spelled_out(normalise(messages)), tools)
        variables["tools"] = None
    return messages, variables, dialect or FALLBACK


class ChatExchange(Exchange):
    prefix, reply_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, intake: Intake, body: ChatBody, name: str) -> None:
        tools, forced = _callable_tools(body)
        shown = body.tools if tools else None
        messages, variables, dialect = conversation(intake.model.template, body, shown or [])
        told = dialect.variables(body.reasoning_effort) if body.reasoning_effort else {}
        params = _params(intake, body, capped=body.reasoning_effort not in told.values())
        variables = told | variables

        grammar, answer = None, answer_rule(params)
        if forced and params.ignore_eos:
            raise RequestError(
                "ignore_eos cannot be used with a forced tool call", param="ignore_eos"
            )
        strict = any(tool["function"].get("strict") for tool in tools) and not params.ignore_eos
        if forced or strict or (tools and answer):
            several = body.parallel_tool_calls and (not forced or isinstance(body.tool_choice, str))
            answer = None if forced else answer or PROSE
            grammar = reply_grammar(dialect, intake.model.tokenizer.added, answer, tools, several)

        super().__init__(intake, body, name, [intake.job(messages, params, variables, grammar)])
        self._parsers = [
            CallParser(dialect, tools, body.parallel_tool_calls)
            for _ in range(params.n if tools else 0)
        ]
        self._begun: set[int] = set()

    def _chunk_choices(self, job: Job, index: int, delta: Choice) -> list[Object]:
        fields, choice = self._render(index, delta)
        news = fields or choice["finish_reason"] or choice["logprobs"]
        chunks = [choice | {"delta": fields}] if news else []
        if index not in self._begun:  # alone, or OpenAI's SDK counts the first logprobs twice
            self._begun.add(index)
            role = {"role": "assistant", "content": ""}
            chunks.insert(
                0, {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            )
        return chunks

    def _reply_choice(self, job: Job, index: int, choice: Choice) -> Object:
        fields, rendered = self._render(index, choice)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in fields else ""
        return rendered | {"message": {"role": "assistant", "content": content} | fields}

    def _render(self, index: int, choice: Choice) -> tuple[Object, Object]:
        """The message's fields, and the choice's."""
        text, reason, fields = choice.text, choice.finish_reason, Object()
        if self._parsers:
            parser = self._parsers[index]
            text, calls = parser.push(text, last=reason is not None)
            for number, call in enumerate(calls, parser.count - len(calls)):
                identity = {
                    "index": number,
                    "id": f"call_{secrets.token_hex(12)}",
                    "type": "function",
                }
                fields.setdefault("tool_calls", []).append(identity | {"function": call._asdict()})
            reason = "tool_calls" if reason == "stop" and parser.count else reason
        if text:
            fields["content"] = text
        if choice.reasoning:
            fields["reasoning"] = fields["reasoning_content"] = choice.reasoning
        return fields, {"index": index, "logprobs": self._logprobs(choice), "finish_reason": reason}

    def _logprobs(self, choice: Choice) -> Object | None:
        if choice.logprobs is None or choice.top_logprobs is None:
            return None

        def entry(token: int, logprob: float) -> Object:
            piece = list(self._tokenizer.piece(token))
            return {"token": self._token_text(token), "logprob": logprob, "bytes": piece}

        each = zip(choice.token_ids, choice.logprobs, choice.top_logprobs, strict=True)
        return {
            "content": [
                entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
                for token, logprob, top in each
            ]
        }


def _params(intake: Intake, body: ChatBody, capped: bool) -> SamplingParams:
    """An effort is `capped` unless the model is told of it in words."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
    budget = body.thinking_token_budget
    if budget is None and capped:
        budget = _THINKING_TOKENS.get(body.reasoning_effort or "")
    return sampling_params(
        body,
        intake.adapters,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        thinking_token_budget=budget,
    )


def _callable_tools(body: ChatBody) -> tuple[Sequence[Tool], bool]:
    """The tools that the answer may call, and whether it has to."""
    tools = checked_tools(body.tools or [])
    match body.tool_choice:
        case "none":
            return [], False
        case "auto":
            return tools, False
        case "required" if tools:
            return tools, True
        case {"type": "function"} as named:
            chosen, forced = [named], True
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as chosen},
        }:
            forced = mode == "required"
        case other:
            raise RequestError(
                f"tool_choice {brief(other)} is unknown, or there are no tools", param="tool_choice"
            )
    by_name = {tool["function"]["name"]: tool for tool in tools}
    try:
        return [by_name[choice["function"]["name"]] for choice in chosen], forced
    except (KeyError, TypeError):
        raise RequestError("tool_choice must name one of the tools", param="tool_choice") from None
