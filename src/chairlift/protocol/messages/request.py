"""From the blocks of Messages to a chat request."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from chairlift.chat.request import ChatRequest, Effort
from chairlift.chat.transcript import Transcript
from chairlift.errors import RequestError
from chairlift.protocol.messages.thinking import from_signature
from chairlift.protocol.messages.tools import Toolbox
from chairlift.protocol.parts import part_text, parts_of, refusal, text_of
from chairlift.protocol.sampling import sampling_params
from chairlift.protocol.schemas import HELLO, Generation, Object, example, loose
from chairlift.protocol.target import Target

_BILLING = "x-anthropic-billing-header"  # it varies, which would spoil the cached prefix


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
        "return_token_ids": (False,),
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

    max_tokens: int = Field(ge=0)


def chat_request(target: Target, body: CountBody) -> ChatRequest:
    transcript, toolbox = Transcript(), Toolbox(body.tools, body.tool_choice)
    system = (part_text(part, "system") for part in parts_of(body.system, "system"))
    if instructions := "\n".join(text for text in system if not text.startswith(_BILLING)):
        transcript.instruct(instructions)
    for index, message in enumerate(body.messages):
        where = f"messages[{index}].content"
        match message:
            case {"role": "system", "content": content}:
                transcript.instruct(text_of(content, where))
            case {"role": "user" | "assistant" as role, "content": content}:
                _add(transcript, toolbox, role, parts_of(content, where), where)
            case _:
                problem = "needs content, and a role out of user, assistant and system"
                raise refusal(f"messages[{index}]", problem)

    messages, variables = transcript.messages(), body.chat_template_kwargs
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        if messages[-1]["content"]:
            variables = {"continue_final_message": True, "add_generation_prompt": False} | variables
        else:
            messages.pop()
    thinking = body.thinking
    budget = {"thinking_token_budget": thinking.budget_tokens} if thinking.type == "enabled" else {}
    schema = _schema(body.output_config.format or body.output_format)
    return ChatRequest(
        messages=messages,
        params=sampling_params(target, body, schema, **budget),
        tools=toolbox.listed,
        calling=toolbox.calling(),
        effort=_effort(thinking, body.output_config.effort),
        variables=variables,
    )


def _add(
    transcript: Transcript, toolbox: Toolbox, role: str, blocks: list[Any], where: str
) -> None:
    """Results come first, since a template wants them straight after their calls."""
    texts = []
    for block in blocks:
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                transcript.think(text or from_signature(block.get("signature")))
            case "assistant", {"type": "redacted_thinking"}:
                pass
            case "assistant", {"type": "tool_use", "id": str(), "name": str()}:
                transcript.call(block["id"], block["name"], block.get("input"))
            case "user", {"type": "tool_result", "tool_use_id": str(identity)}:
                transcript.result(identity, _result(toolbox, block, where))
            case _, {"type": "thinking" | "tool_use" | "tool_result" as kind}:
                raise refusal(where, f"has a {kind} block that lacks a field or has the wrong role")
            case _:
                texts.append(part_text(block, where))
    if texts:
        transcript.say(role, "\n".join(texts))


def _result(toolbox: Toolbox, block: Object, where: str) -> str:
    def text(part: Any) -> str:
        match part:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return toolbox.load(name)
        return part_text(part, where, lenient=True)

    said = "\n".join(map(text, parts_of(block.get("content") or "", where)))
    return f"Error: {said}" if block.get("is_error") else said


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
