"""/v1/chat/completions"""

from collections.abc import Collection
from functools import partial
from typing import Any

from chairlift.chat.events import Call, EventReader, Finished, Reasoning, Text
from chairlift.chat.request import ChatRequest
from chairlift.chat.tools.calling import calling_of
from chairlift.chat.tools.definitions import Tool, checked_tools
from chairlift.errors import RequestError
from chairlift.messages import GenerationRequest
from chairlift.protocol.choices import ChoicesWriter, Extras, token_text
from chairlift.protocol.logprobs import AnswerScores
from chairlift.protocol.models import Target
from chairlift.protocol.prompt import ChatPrompt
from chairlift.protocol.route import Context, Route
from chairlift.protocol.sampling import sampling_params
from chairlift.protocol.schemas import ChatBody, Object
from chairlift.protocol.toolbox import custom_input, custom_tool
from chairlift.protocol.writer import Prepared
from chairlift.request import Choice
from chairlift.text.tokenizer import Tokenizer

PATH = "/v1/chat/completions"


def prepare(context: Context, given: Any) -> Prepared:
    target, body = context.parse(ChatBody, given, "generate")
    request = ChatPrompt(target.inputs, chat_request(target, body)).request()
    prompt: Object = {"prompt_token_ids": request.tokens} if body.return_token_ids else {}
    if body.return_prompt_text:
        prompt["prompt_text"] = target.inputs.model.tokenizer.decode(request.tokens)
    writer = partial(
        ChatWriter,
        extras=Extras.asked_by(body),
        include_reasoning=body.include_reasoning,
        prompt=prompt,
        custom_tools=[t["custom"]["name"] for t in body.tools or () if t["type"] == "custom"],
    )
    return Prepared.of(context, target, [request], writer, stream=body.stream, choices=body.n)


ROUTES = [Route(PATH, "chat_completion", prepare, ChatBody)]


def chat_request(target: Target, body: ChatBody) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
    tools = checked_tools(list(map(_as_function, body.tools or [])))
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    return ChatRequest(
        messages=body.messages,
        params=sampling_params(target, body, logprobs=logprobs),
        tools=tools,
        calling=calling_of(_as_function_choice(body.tool_choice), tools, body.parallel_tool_calls),
        effort=body.reasoning_effort,
        include_reasoning=body.include_reasoning,
        variables=_variables(body),
    )


class ChatWriter(ChoicesWriter):
    prefix, reply_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        prepared: Prepared,
        context: Context,
        extras: Extras,
        include_reasoning: bool,
        prompt: Object,  # the fields that repeat it
        custom_tools: Collection[str],
    ) -> None:
        super().__init__(prepared, context, extras)
        self._prompt, self._custom = prompt, custom_tools
        self._events = EventReader(include_reasoning)
        (request,) = self.requests
        scored = 0 if request.params.logprobs is None else request.params.n
        self._scores = [AnswerScores(self._tokenizer, request) for _ in range(scored)]
        self._calls = [0] * request.params.n
        self._begun: set[int] = set()

    def _lazy_reply(self) -> Object:
        return super()._lazy_reply() | self._prompt

    def _chunks(self, request: GenerationRequest, index: int, delta: Choice) -> list[Object]:
        chunks = []
        if index not in self._begun:  # alone, or OpenAI's SDK counts the first logprobs twice
            role = {"role": "assistant", "content": ""}
            first = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            prompt = {} if self._begun else self._prompt
            chunks.append(self._delta_chunk(request, first, 0) | prompt)
            self._begun.add(index)
        fields, choice = self._render(index, delta)
        scored = choice["logprobs"] and choice["logprobs"]["content"]
        chunk = self._delta_chunk(request, choice | {"delta": fields}, len(delta.token_ids))
        if fields or scored or choice["finish_reason"] or self._extras.token_ids:
            chunks.append(chunk)
        return chunks

    def _reply_choice(self, request: GenerationRequest, index: int, choice: Choice) -> Object:
        fields, rendered = self._render(index, choice)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in fields else ""
        return rendered | {"message": {"role": "assistant", "content": content} | fields}

    def _render(self, index: int, delta: Choice) -> tuple[Object, Object]:
        """The message's fields, and the choice's."""
        fields, reason = Object(), None
        for event in self._events.read(index, delta):
            match event:
                case Reasoning(text):
                    fields["reasoning"] = fields["reasoning_content"] = text
                case Text(text):
                    fields["content"] = text
                case Call(identity, name, arguments):
                    call = {"index": self._calls[index], "id": f"call_{identity}"}
                    fields.setdefault("tool_calls", []).append(call | self._call(name, arguments))
                    self._calls[index] += 1
                case Finished():
                    reason = event.reason
        logprobs = None
        if self._scores:
            logprobs = {"content": logprob_entries(self._scores[index], self._tokenizer, delta)}
        choice = {"index": index, "logprobs": logprobs, "finish_reason": reason}
        return fields, choice | self._vllm_fields(delta)

    def _call(self, name: str, arguments: str) -> Object:
        if name in self._custom:
            return {"type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}
        return {"type": "function", "function": {"name": name, "arguments": arguments}}


def logprob_entries(scores: AnswerScores, tokenizer: Tokenizer, delta: Choice) -> list[Object]:
    def entry(piece: bytes, logprob: float) -> Object:
        # Unlike a list, a tuple of numbers costs the garbage collector nothing.
        return {"token": token_text(piece), "logprob": logprob, "bytes": tuple(piece)}

    spell = tokenizer.piece
    return [
        entry(piece, logprob) | {"top_logprobs": [entry(spell(t), p) for t, p in top.items()]}
        for _, piece, logprob, top in scores.push(delta, delta._spans)
    ]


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


def _as_function(tool: Object) -> Tool:
    match tool:
        case {"type": "custom", "custom": {"name": name, "format": {"grammar": grammar}} as custom}:
            return custom_tool(name, custom.get("description"), grammar)
        case {"type": "custom", "custom": {"name": name} as custom}:
            return custom_tool(name, custom.get("description"), None)
    return tool


def _as_function_choice(choice: Any) -> Any:
    match choice:
        case {"type": "custom", "custom": named}:
            return {"type": "function", "function": named}
        case {"allowed_tools": {"tools": [*tools]} as allowed}:
            allowed = allowed | {"tools": list(map(_as_function_choice, tools))}
            return choice | {"allowed_tools": allowed}
    return choice
