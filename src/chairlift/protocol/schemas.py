"""The fields of each request. Unknown ones are let through, and null counts as absent."""

from functools import cache
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
)
from pydantic.json_schema import SkipJsonSchema, WithJsonSchema

from chairlift.chat.effort import Effort
from chairlift.errors import RequestError, brief
from chairlift.options import Option, options_of
from chairlift.protocol.values import check_field
from chairlift.request import CONSTRAINTS, MAX_LOGPROBS, SamplingParams
from chairlift.validation import locate

Object = dict[str, Any]
Neutral = dict[str, tuple[Any, ...]]

HELLO = [{"role": "user", "content": "Hello"}]

# Fields of OpenAI, vLLM and llama.cpp that would change the answer, and the values that do not.
_NOT_HONOURED: Neutral = {
    "allowed_token_ids": (),
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "image_data": ([],),
    "images": ([],),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora": ([],),
    "mirostat": (0,),
    "modalities": (["text"], []),
    "moderation": (),
    "n_probs": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_token_strs": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "watermarking": (False,),
    "web_search_options": (),
    "with_pieces": (False,),
    "xtc_probability": (0,),
}

_LENGTH = ("max_completion_tokens", "max_tokens", "n_predict")
_REPETITION = ("repetition_penalty", "repeat_penalty")
_SCHEMA = ("guided_json", "json_schema")
_GRAMMAR = ("guided_grammar", "grammar")
_CONSTRAINT = (
    *(*_SCHEMA, *_GRAMMAR),
    *("guided_regex", "guided_choice", "response_format", "structured_outputs"),
)
_PROMPTS = {"prompt", "tokens"}  # which the engine checks and bounds
_RANDOM_SEED = -1  # to llama.cpp and vLLM


def with_defaults(body: Object, defaults: Object) -> Object:
    """A default gives way to the body's own setting, under whichever name the body has it."""
    stated, groups = _stated(body), (_LENGTH, _REPETITION, _CONSTRAINT)
    taken = [name for group in groups if stated.keys() & group for name in group]
    return {name: value for name, value in defaults.items() if name not in taken} | stated


def _stated(body: Object) -> Object:
    """Without the values that stand for no setting."""
    stated = {name: value for name, value in body.items() if value is not None}
    if stated.get("seed") == _RANDOM_SEED:
        del stated["seed"]
    return stated


def checked_effort(effort: Any, param: str) -> Effort | None:
    """For one that is set in the middle of a conversation."""
    if effort not in (None, *get_args(Effort)):
        known = ", ".join(get_args(Effort))
        raise RequestError(f"an effort must be one of {known}, not {brief(effort)}", param=param)
    return effort


def loose(*types: str) -> WithJsonSchema:
    """For values that the engine checks itself, with better messages than a union gives."""
    return WithJsonSchema({"type": list(types)})


def _either(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


def _tidy(value: Any) -> Any:
    """To JSON, 3.0 is the whole number 3, and pandas writes it so."""
    return int(value) if type(value) is float and value.is_integer() else value


def example(body: Object) -> ConfigDict:
    """What /docs offers to send."""
    return ConfigDict(json_schema_extra={"examples": [body]})


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore", defer_build=True)  # a quicker start
    not_honoured: ClassVar[Neutral] = _NOT_HONOURED

    model: str | None = Field(None, description="may be left out")
    keep_alive: Annotated[Any, loose("number", "string")] = Field(
        None, description="with --on-demand, how long the model then stays loaded"
    )

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise RequestError("the request must be a JSON object")
        given = {name: _tidy(value) for name, value in _stated(body).items()}
        for name in sorted(given.keys() & cls.not_honoured.keys()):
            if given[name] not in cls.not_honoured[name]:
                raise RequestError(
                    f"{name} is not supported", param=name, code="unsupported_parameter"
                )
        for name in sorted(given.keys() & _names(cls) - _PROMPTS):
            check_field(name, given[name])
        return validated(cls, given)


_Model = TypeVar("_Model", bound=BaseModel)


def validated(schema: type[_Model], given: Object) -> _Model:
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise RequestError(locate(first), param=param) from None


@cache
def _names(body: type[Body]) -> set[str]:
    aliases = (field.validation_alias for field in body.model_fields.values())
    others = (alias.choices for alias in aliases if isinstance(alias, AliasChoices))
    return {*body.model_fields, *(str(name) for names in others for name in names)}


# The fields of SamplingParams that a body takes as they are. It spells the others its own way.
PLAIN_SAMPLING = {
    name: option
    for name, option in options_of(SamplingParams).items()
    if name not in (*CONSTRAINTS, "lora", "logprobs", "prompt_logprobs", "stop", "logit_bias")
}


def _body_field(option: Option) -> Any:
    """Only its type is checked here. SamplingParams checks its range."""
    kind = option.type
    if option.is_list:
        kind = GenericAlias(list, get_args(kind))
    elif option.choices:
        kind = Literal[option.choices]
    return kind | None, Field(None, description=option.help or None)


if TYPE_CHECKING:
    _Sampling = Body
else:
    _fields = {name: _body_field(option) for name, option in PLAIN_SAMPLING.items()}
    _Sampling = create_model("Sampling", __base__=Body, **_fields)


class Generation(_Sampling):
    """Every API takes these, under OpenAI's and vLLM's names where it has none of its own."""

    max_tokens: int | None = _either(*_LENGTH)
    min_tokens: int | None = None
    repetition_penalty: float | None = _either(*_REPETITION)
    n: int = Field(1, le=1)
    stop: Annotated[Any, loose("string", "array")] = None
    logit_bias: dict[str, float] | None = None
    response_format: Object | None = None
    structured_outputs: Object | None = None
    guided_json: Object | str | None = _either(*_SCHEMA)
    guided_regex: str | None = None
    guided_choice: Annotated[Any, loose("array")] = None
    guided_grammar: str | None = _either(*_GRAMMAR)
    stream: bool = False


class ChoicesBody(Generation):
    n: int = 1
    return_token_ids: bool = False
    stream_options: Object | None = None
    include_usage: SkipJsonSchema[bool | None] = Field(
        None, validation_alias=AliasPath("stream_options", "include_usage")
    )
    continuous_usage: SkipJsonSchema[bool | None] = Field(
        None, validation_alias=AliasPath("stream_options", "continuous_usage_stats")
    )


class CompletionBody(ChoicesBody):
    model_config = example({"prompt": "Once upon a time", "max_tokens": 16})
    not_honoured = _NOT_HONOURED | {"continue_final_message": (False,)}

    prompt: Annotated[Any, loose("string", "array")]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatBody(ChoicesBody):
    model_config = example({"messages": HELLO, "max_tokens": 32})

    messages: list[Object] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    tools: list[Object] | None = None
    tool_choice: Annotated[Any, loose("string", "object")] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    chat_template_kwargs: Object | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    return_prompt_text: bool = False
    echo: Literal[False] = False


class TokenizeBody(Body):
    model_config = example({"prompt": "Once upon a time"})

    prompt: str | None = _either("prompt", "content")
    add_special_tokens: bool = True
    messages: list[Object] | None = Field(None, description="with any other field of a chat")


class DetokenizeBody(Body):
    model_config = example({"tokens": [72, 73]})

    tokens: list[int] = Field(fail_fast=True)
