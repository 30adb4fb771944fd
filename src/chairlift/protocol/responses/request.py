"""From the items of Responses to a chat request."""

from typing import Annotated, Any, NoReturn

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from chairlift.chat.effort import Effort
from chairlift.chat.request import ChatRequest
from chairlift.errors import RequestError
from chairlift.protocol.history import History
from chairlift.protocol.models import Target
from chairlift.protocol.responses.items import Conversation
from chairlift.protocol.responses.tools import ResponsesToolbox
from chairlift.protocol.sampling import ANY_OBJECT, sampling_params
from chairlift.protocol.schemas import Generation, Object, checked_effort, example, loose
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
        "enable_response_messages": (False,),
        "previous_input_messages": ([],),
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


def _items(body: ResponsesBody, history: History) -> list[tuple[str, Object]]:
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
    target: Target, body: ResponsesBody, history: History
) -> tuple[ChatRequest, Conversation]:
    if "message.output_text.logprobs" in body.include:
        raise RequestError("logprobs come only with chat completions", param="include")
    toolbox = ResponsesToolbox(body.tools, body.tool_choice)
    conversation = Conversation(toolbox, history, target.inputs.model.viewer)
    if body.instructions:
        conversation.transcript.instruct(body.instructions)
    conversation.read(_items(body, history))
    settings = {"effort": body.reasoning.effort, "format": body.text.get("format")}
    settings |= conversation.settings
    request = ChatRequest(
        messages=conversation.transcript.messages(),
        params=sampling_params(target, body, _schema(settings["format"])),
        tools=conversation.toolbox.listed,
        calling=conversation.toolbox.calling(body.parallel_tool_calls),
        effort=checked_effort(settings["effort"], "input"),
        include_reasoning=body.include_reasoning,
        variables=body.chat_template_kwargs,
    )
    return request, conversation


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
