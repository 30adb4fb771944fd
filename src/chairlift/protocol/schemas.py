"""The fields of each request. Unknown ones are let through, and null counts as absent."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, ValidationError
from pydantic.json_schema import SkipJsonSchema, WithJsonSchema

from chairlift.errors import RequestError
from chairlift.request import MAX_LOGPROBS
from chairlift.validation import locate

Object = dict[str, Any]

# Fields of OpenAI, vLLM and llama.cpp that would change the answer, and the values that do not.
_NOT_HONOURED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_grammar": (),
    "image_data": ([],),
    "images": ([],),
    "include_stop_str_in_output": (False,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"], []),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_token_strs": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structural_tag": (),
    "suffix": ("",),
    "top_n_sigma": (-1, 0),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}

_LENGTH = ("max_completion_tokens", "max_tokens", "n_predict")
_REPETITION = ("repetition_penalty", "repeat_penalty")
_SCHEMA = ("guided_json", "json_schema")
_CONSTRAINT = (*_SCHEMA, "guided_regex", "guided_choice", "response_format", "structured_outputs")
_RANDOM_SEED = -1  # to llama.cpp and vLLM


def with_defaults(body: Object, defaults: Object) -> Object:
    """A default gives way to the body's own setting, under whichever name the body has it."""
    own, groups = _stated(body), (_LENGTH, _REPETITION, _CONSTRAINT)
    taken = [name for group in groups if own.keys() & group for name in group]
    return {name: value for name, value in defaults.items() if name not in taken} | own


def _stated(body: Object) -> Object:
    """Without the values that stand for no setting."""
    own = {name: value for name, value in body.items() if value is not None}
    if own.get("seed") == _RANDOM_SEED:
        del own["seed"]
    return own


def _loose(*types: str) -> WithJsonSchema:
    """For values that the engine checks itself, with better messages than a union gives."""
    return WithJsonSchema({"type": list(types)})


def _either(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


def _tidy(value: Any) -> Any:
    """To JSON, 3.0 is the whole number 3, and pandas writes it so."""
    return int(value) if type(value) is float and value.is_integer() else value


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")

    model: str | None = Field(None, description="may be left out")

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise RequestError("the request must be a JSON object")
        given = {name: _tidy(value) for name, value in _stated(body).items()}
        for name in sorted(given.keys() & _NOT_HONOURED.keys()):
            if given[name] not in _NOT_HONOURED[name]:
                raise RequestError(
                    f"{name} is not supported", param=name, code="unsupported_parameter"
                )
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise RequestError(locate(first), param=param) from None


class Generation(Body):
    max_tokens: int | None = _either(*_LENGTH)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: Annotated[Any, _loose("string", "array")] = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    logit_bias: dict[str, float] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = _either(*_REPETITION)
    priority: int = 0
    response_format: Object | None = None
    structured_outputs: Object | None = None
    guided_json: Object | str | None = _either(*_SCHEMA)
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    stream: bool = False
    stream_options: Object | None = None
    include_usage: SkipJsonSchema[bool | None] = Field(
        None, validation_alias=AliasPath("stream_options", "include_usage")
    )


class CompletionBody(Generation):
    prompt: Annotated[Any, _loose("string", "array")] = Field(examples=["Once upon a time"])
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatBody(Generation):
    messages: list[Object] = Field(examples=[[{"role": "user", "content": "Hello"}]], min_length=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    tools: list[Object] | None = None
    tool_choice: Annotated[Any, _loose("string", "object")] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    thinking_token_budget: int | None = None
    chat_template_kwargs: Object | None = None
    add_generation_prompt: bool = True
    echo: Literal[False] = False


class TokenizeBody(Body):
    prompt: str | None = _either("prompt", "content")
    messages: list[Object] | None = None
    tools: list[Object] | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True
    chat_template_kwargs: Object | None = None


class DetokenizeBody(Body):
    tokens: list[int]
