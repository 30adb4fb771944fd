"""From the items of Responses to a chat request."""

from typing import Annotated, Any, NoReturn

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from chairlift.chat.request import ChatRequest, Effort
from chairlift.chat.transcript import Transcript
from chairlift.errors import RequestError, brief
from chairlift.protocol.parts import result_text, text_of
from chairlift.protocol.responses.store import History
from chairlift.protocol.responses.tools import Toolbox, flat_name
from chairlift.protocol.sampling import ANY_OBJECT, sampling_params
from chairlift.protocol.schemas import Generation, Object, example, loose
from chairlift.protocol.target import Target
from chairlift.protocol.values import check_field


class ReasoningSettings(BaseModel):
    model_config = ConfigDict(strict=True)

    effort: Effort | None = None


class ResponsesBody(Generation):
    model_config = example({"input": "Hello", "max_output_tokens": 32})
    not_honoured = Generation.not_honoured | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
        "return_token_ids": (False,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: Annotated[Any, loose("string", "array")] = Field(default=[])
    instructions: str | None = None
    max_tokens: int | None = Field(
        None, validation_alias=AliasChoices("max_output_tokens", "max_tokens")
    )
    tools: list[Object] = Field(default=[])
    tool_choice: Annotated[Any, loose("string", "object")] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningSettings = ReasoningSettings()
    include_reasoning: bool = True
    text: Object = Field(default={})
    include: list[str] = Field(default=[])
    previous_response_id: str | None = None
    store: bool = True
    metadata: Object = Field(default={})
    chat_template_kwargs: Object = Field(default={})


def conversation(body: ResponsesBody, history: History) -> list[tuple[str, Object]]:
    """Every item, stored or sent, with the name that an error gives it."""
    earlier = history.through(body.previous_response_id) if body.previous_response_id else []
    items = [("an earlier item", item) for item in earlier]
    sent = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not isinstance(sent, list) or not (sent or earlier):
        _refuse("input must be text, or a list with at least one item")
    for index, item in enumerate(sent):
        if not isinstance(item, dict):
            _refuse(f"input[{index}] must be an object")
        stored = "id" in item and (item.get("type") or item.get("role")) in (None, "item_reference")
        items.append((f"input[{index}]", history.item(item["id"]) if stored else item))
    if earlier:
        check_field("input", [item for _, item in items])  # or a chain could grow without end
    return items


def chat_request(
    target: Target, body: ResponsesBody, items: list[tuple[str, Object]], toolbox: Toolbox
) -> ChatRequest:
    if "message.output_text.logprobs" in body.include:
        raise RequestError("logprobs come only with chat completions", param="include")
    transcript = Transcript()
    if body.instructions:
        transcript.instruct(body.instructions)
    for where, item in items:
        _add(transcript, item, where)
    return ChatRequest(
        messages=transcript.messages(),
        params=sampling_params(target, body, _schema(body.text.get("format"))),
        tools=toolbox.tools,
        calling=toolbox.calling(body.tool_choice, body.parallel_tool_calls),
        effort=body.reasoning.effort,
        include_reasoning=body.include_reasoning,
        variables=body.chat_template_kwargs,
    )


def _add(transcript: Transcript, item: Object, where: str) -> None:
    kind = item.get("type") or "message"
    match kind, item:
        case "message", {"role": "system" | "developer", "content": content}:
            transcript.instruct(text_of(content, f"{where}.content"))
        case "message", {"role": "assistant", "content": None}:  # as beside a call
            pass
        case "message", {"role": "user" | "assistant" as role, "content": content}:
            transcript.say(role, text_of(content, f"{where}.content"))
        case "reasoning", _:
            parts = "content" if item.get("content") else "summary"
            transcript.think(text_of(item.get(parts) or "", f"{where}.{parts}"))
        case "function_call", {"call_id": str(identity), "name": str()}:
            transcript.call(identity, flat_name(item), item.get("arguments"))
        case "custom_tool_call", {"call_id": str(identity), "name": str()}:
            transcript.call(identity, flat_name(item), {"input": item.get("input") or ""})
        case (
            "function_call_output" | "custom_tool_call_output",
            {"call_id": str(identity), "output": output},
        ):
            transcript.result(
                identity, result_text("" if output is None else output, f"{where}.output")
            )
        case _:
            _refuse(f"{where}, of type {brief(kind)}, {_needs(kind)}")


def _needs(kind: Any) -> str:
    match kind:
        case "message":
            return "needs content, and a role out of system, developer, user and assistant"
        case "function_call" | "custom_tool_call":
            return "needs call_id and name"
        case "function_call_output" | "custom_tool_call_output":
            return "needs call_id and output"
    return "is not supported"


def _schema(wanted: Any) -> Any:
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return ANY_OBJECT
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
    raise RequestError(
        "text.format must be of type text, json_object or json_schema (with schema)", param="text"
    )


def _refuse(message: str) -> NoReturn:
    raise RequestError(message, param="input")
