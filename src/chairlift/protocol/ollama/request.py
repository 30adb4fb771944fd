"""From the bodies of /api/chat and /api/generate to a chat request."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from chairlift.chat.effort import Effort
from chairlift.chat.request import ChatRequest
from chairlift.chat.tools.calling import calling_of
from chairlift.chat.tools.definitions import checked_tools
from chairlift.chat.tools.history import Message, Messages
from chairlift.errors import RequestError
from chairlift.protocol.models import Target
from chairlift.protocol.sampling import ANY_OBJECT, sampling_params
from chairlift.protocol.schemas import HELLO, Body, Generation, Neutral, Object, example
from chairlift.request import MAX_LOGPROBS, SamplingParams

# Ollama's users expect these of a model whose makers chose none.
_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}


class Options(Generation):
    """Those that set Ollama's runner up, such as num_ctx and num_thread, have no effect."""

    not_honoured = Generation.not_honoured | {"tfs_z": (1,)}

    num_predict: int | None = None
    repeat_last_n: int | None = None


class AnswerBody(Body):
    not_honoured: ClassVar[Neutral] = {}

    stream: bool = True
    format: Literal["", "json"] | Object = ""
    options: Object = Field(default={}, description="with any sampling field of the other APIs")
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


class ChatBody(AnswerBody):
    model_config = example({"messages": HELLO, "stream": False, "options": {"num_predict": 32}})

    messages: list[Object] = Field(default=[])
    tools: list[Object] = Field(default=[])


class GenerateBody(AnswerBody):
    model_config = example({"prompt": "Hello", "stream": False, "options": {"num_predict": 32}})
    not_honoured: ClassVar[Neutral] = {"context": ([],), "suffix": ("",), "template": ("",)}

    prompt: str = ""
    system: str = ""
    images: list[str] = Field(default=[])
    raw: bool = False

    def messages(self) -> Messages:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.prompt, "images": self.images}]


def params_of(target: Target, body: AnswerBody) -> SamplingParams:
    usual = {} if target.inputs.model.has_own_sampling else _USUAL_SAMPLING
    given = {name: value for name, value in body.options.items() if value is not None}
    options = Options.parse(usual | given)
    particular: Object = {"logprobs": body.top_logprobs if body.logprobs else None}
    if options.num_predict and options.num_predict > 0:
        particular["max_tokens"] = options.num_predict
    if options.repeat_last_n == 0:
        particular["repetition_penalty"] = 1.0
    schema = ANY_OBJECT if body.format == "json" else body.format or None
    return sampling_params(target, options, schema, **particular)


def chat_request(
    target: Target, body: AnswerBody, given: Messages, tools: list[Object]
) -> ChatRequest:
    messages, variables = _with_call_ids(list(map(_message, given))), Object()
    last = messages[-1]
    if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
        variables = {"continue_final_message": True, "add_generation_prompt": False}
    listed = checked_tools([tool | {"type": tool.get("type") or "function"} for tool in tools])
    model, effort = target.inputs.model, _effort(body.think)
    if model.template_for(target.adapter).reasons({"tools": listed}, model.tokenizer.added):
        variables["enable_thinking"] = body.think is not False
    elif body.think:
        raise RequestError(f"{target.name} does not support thinking", param="think")
    return ChatRequest(
        messages=messages,
        params=params_of(target, body),
        tools=listed,
        calling=calling_of("auto", listed),
        effort=effort,
        variables=variables,
    )


def _effort(think: bool | Effort | None) -> Effort | None:
    if think is False:
        return "none"
    return None if think is True else think


def _message(given: Message) -> Message:
    """In the form of chat completions. Clients written in Go send every field, even if empty."""
    message = {"role": None, "content": ""} | {key: value for key, value in given.items() if value}
    if isinstance(role := message["role"], str):
        message["role"] = role.lower()
    if "thinking" in message:
        message["reasoning"] = message.pop("thinking")
    return message


def _with_call_ids(messages: Messages) -> Messages:
    """Most clients keep no ids. A result then goes to the call with its name, or to the next."""
    unanswered: list[Object] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            message["tool_calls"] = _calls(message["tool_calls"], index)
            unanswered = [*message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            name = message.pop("tool_name", None)
            by_id = [call for call in unanswered if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in unanswered if call["function"]["name"] == name]
            unanswered.remove(call := (by_id or by_name or unanswered)[0])
            message["tool_call_id"] = call["id"]
    return messages


def _calls(given: Any, index: int) -> list[Object]:
    calls = []
    entries: list[Any] = given if isinstance(given, list) else [None]
    for place, call in enumerate(entries):
        match call:
            case {"function": {"name": str(name)} as function}:
                called = {"name": name, "arguments": function.get("arguments")}
                identity = call.get("id") or f"call_{index}_{place}"
                calls.append({"id": identity, "type": "function", "function": called})
            case _:
                fault = f"messages[{index}].tool_calls must each have a function with a name"
                raise RequestError(fault, param="messages")
    return calls
