"""/v1/chat/completions"""

from collections.abc import Sequence
from typing import Any

from chairlift.chat.events import Call, Finished, Reasoning, Text, Turn
from chairlift.chat.logprobs import AnswerScores
from chairlift.chat.request import Calling, ChatRequest, named_tools, unknown_choice
from chairlift.engine.job import Job
from chairlift.errors import RequestError
from chairlift.protocol.choices import ChoicesExchange, token_text
from chairlift.protocol.sampling import sampling_params
from chairlift.protocol.schemas import ChatBody, Object
from chairlift.protocol.target import Target
from chairlift.request import Choice
from chairlift.text.tools.definitions import Tool, checked_tools


def chat_request(target: Target, body: ChatBody) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
    tools = checked_tools(body.tools or [])
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    return ChatRequest(
        messages=body.messages,
        params=sampling_params(target, body, logprobs=logprobs),
        tools=tools,
        calling=_calling(body.tool_choice, tools, body.parallel_tool_calls),
        effort=body.reasoning_effort,
        include_reasoning=body.include_reasoning,
        variables=_variables(body),
    )


class ChatExchange(ChoicesExchange):
    prefix, reply_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, target: Target, body: ChatBody) -> None:
        self._turn = Turn(target.intake, chat_request(target, body))
        job = self._turn.job
        super().__init__(target, body, [job])
        self._scores = [AnswerScores(self._tokenizer, job) for _ in range(body.n * body.logprobs)]
        self._prompt_ids = {"prompt_token_ids": job.prompt} if body.return_token_ids else {}
        self._calls = [0] * body.n
        self._begun: set[int] = set()

    def lazy_reply(self) -> Object:
        return super().lazy_reply() | self._prompt_ids

    def _chunks(self, job: Job, index: int, delta: Choice) -> list[Object]:
        chunks = []
        if index not in self._begun:  # alone, or OpenAI's SDK counts the first logprobs twice
            role = {"role": "assistant", "content": ""}
            first = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            chunks.append(self._chunk(first) | ({} if self._begun else self._prompt_ids))
            self._begun.add(index)
        fields, choice = self._render(index, delta)
        scored = choice["logprobs"] and choice["logprobs"]["content"]
        if fields or scored or choice["finish_reason"] or self._wants_ids:
            chunks.append(self._chunk(choice | {"delta": fields}))
        return chunks

    def _reply_choice(self, job: Job, index: int, choice: Choice) -> Object:
        fields, rendered = self._render(index, choice)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in fields else ""
        return rendered | {"message": {"role": "assistant", "content": content} | fields}

    def _render(self, index: int, delta: Choice) -> tuple[Object, Object]:
        """The message's fields, and the choice's."""
        fields, reason = Object(), None
        for event in self._turn.read(index, delta):
            match event:
                case Reasoning(text):
                    fields["reasoning"] = fields["reasoning_content"] = text
                case Text(text):
                    fields["content"] = text
                case Call(identity, name, arguments):
                    call = {"index": self._calls[index], "id": f"call_{identity}"}
                    call |= {"type": "function", "function": {"name": name, "arguments": arguments}}
                    fields.setdefault("tool_calls", []).append(call)
                    self._calls[index] += 1
                case Finished():
                    reason = event.reason
        logprobs = self._logprobs(index, delta) if self._scores else None
        choice = {"index": index, "logprobs": logprobs, "finish_reason": reason}
        return fields, choice | self._vllm_fields(delta)

    def _logprobs(self, index: int, delta: Choice) -> Object:
        def entry(piece: bytes, logprob: float) -> Object:
            # Unlike a list, a tuple of numbers costs the garbage collector nothing.
            return {"token": token_text(piece), "logprob": logprob, "bytes": tuple(piece)}

        spell = self._tokenizer.piece
        scores = self._scores[index].push(delta, self._turn.spans(index))
        content = [
            entry(piece, logprob) | {"top_logprobs": [entry(spell(t), p) for t, p in top.items()]}
            for _, piece, logprob, top in scores
        ]
        return {"content": content}


def _variables(body: ChatBody) -> Object:
    if body.continue_final_message and body.add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true",
            param="continue_final_message",
        )
    opens = body.add_generation_prompt is not False and not body.continue_final_message
    switches = ("continue_final_message", "add_special_tokens")
    variables = {name: True for name in switches if getattr(body, name)}
    return variables | {"add_generation_prompt": opens} | (body.chat_template_kwargs or {})


def _calling(choice: Any, tools: Sequence[Tool], several: bool) -> Calling:
    match choice:
        case "none":
            return Calling()
        case "auto":
            return Calling(tools, False, several)
        case "required" if tools:
            return Calling(tools, True, several)
        case {"type": "function"}:
            return Calling(named_tools(tools, [_name(choice)]), True, several=False)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed},
        }:
            return Calling(named_tools(tools, map(_name, allowed)), mode == "required", several)
    raise unknown_choice(choice)


def _name(tool: Any) -> Any:
    match tool:
        case {"function": {"name": name}}:
            return name
    return tool
