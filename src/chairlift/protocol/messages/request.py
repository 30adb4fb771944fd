"""From the blocks of Messages to a chat request."""

import re
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from chairlift.chat.effort import Effort
from chairlift.chat.request import ChatRequest
from chairlift.chat.tools.history import joined
from chairlift.errors import RequestError
from chairlift.protocol.messages.blocks import Conversation
from chairlift.protocol.messages.tools import MessagesToolbox
from chairlift.protocol.models import Target
from chairlift.protocol.sampling import sampling_params
from chairlift.protocol.schemas import HELLO, Generation, Object, checked_effort, example, loose

# This line varies, which would spoil the cached prefix.
_BILLING = re.compile(r"\Ax-anthropic-billing-header.*\n*")


class Thinking(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None


class OutputConfig(BaseModel):
    model_config = ConfigDict(strict=True)

    effort: Effort | None = None
    format: Object | None = None


class CountBody(Generation):
    model_config = example({"messages": HELLO})
    not_honoured = Generation.not_honoured | {
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "enabled"}, {"type": "disabled"}),  # with no token
        "return_token_ids": (False,),
        "thread": ({"type": "create"},),
    }

    messages: list[Object] = Field(min_length=1)
    system: Annotated[Any, loose("string", "array")] = ""
    stop: Annotated[Any, loose("array")] = Field(
        None, validation_alias=AliasChoices("stop_sequences", "stop")
    )
    tools: list[Object] = Field(default=[])
    tool_choice: Object = Field(default={"type": "auto"})
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Object | None = None  # the older place of output_config.format
    chat_template_kwargs: Object = Field(default={})


class MessagesBody(CountBody):
    model_config = example({"messages": HELLO, "max_tokens": 32})
    not_honoured = CountBody.not_honoured | {"compaction": ()}

    max_tokens: int = Field(ge=0)


def chat_request(target: Target, body: CountBody) -> ChatRequest:
    toolbox = MessagesToolbox(body.tools, body.tool_choice)
    conversation = Conversation(toolbox, target.inputs.model.viewer)
    reader = conversation.transcript.reader("system")
    system = (_BILLING.sub("", reader.part(part)) for part in reader.parts(body.system))
    if instructions := joined(*system, gap="\n"):
        conversation.transcript.instruct(instructions, reader)
    conversation.read(body.messages)

    messages, variables = conversation.transcript.messages(), body.chat_template_kwargs
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        if body.messages[-1]["role"] == "user":  # with nothing in it, which is still no prefill
            messages.append({"role": "user", "content": ""})
        elif messages[-1]["content"]:
            variables = {"continue_final_message": True, "add_generation_prompt": False} | variables
        else:
            messages.pop()
    thinking = body.thinking
    budget = {"thinking_token_budget": thinking.budget_tokens} if thinking.type == "enabled" else {}
    schema = _schema(body.output_config.format or body.output_format)
    effort = checked_effort(conversation.effort, "messages") or body.output_config.effort
    return ChatRequest(
        messages=messages,
        params=sampling_params(target, body, schema, **budget),
        tools=toolbox.listed,
        calling=toolbox.calling(),
        effort=_effort(thinking, effort),
        variables=variables,
    )


def _effort(thinking: Thinking, effort: Effort | None) -> Effort | None:
    if thinking.type == "disabled":
        return "none"
    return effort or ("high" if thinking.type == "enabled" else None)


def _schema(wanted: Object | None) -> Any:
    match wanted:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
    raise RequestError(
        "output_config.format must be of type json_schema, with schema", param="output_config"
    )
