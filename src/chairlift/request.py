"""What a caller asks for, and what comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Annotated, Any

from chairlift.errors import RequestError
from chairlift.validation import Rule, number

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Conversation

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


def _schema_of(model: Any) -> Any:
    """Pydantic lets unknown fields through, and a language model would invent them without end."""
    if not hasattr(model, "model_json_schema"):
        return model
    schema = model.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def _field(rule: Rule, default: Any = None) -> Any:
    return field(default=default, metadata={"rule": rule})


_COUNT = number(int, 0, 2**63 - 1)
_Token = Annotated[int, _COUNT]
_Text = Annotated[str, Rule(str, strict=True, min_length=1)]
_STOPS = Rule(
    tuple[Annotated[str, Rule(_Text, max_length=MAX_STOP_LENGTH)], ...],
    f"at most {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH:,} characters",
    lambda stop: [stop] if isinstance(stop, str) else stop,
    max_length=MAX_STOPS,
)
_Biases = dict[_Token, Annotated[float, number(float, -100, 100)]]
_BIASES = Rule(_Biases, "a mapping from token ids to numbers from -100 to 100", lambda b: b or {})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. Sampling values left as None come from the model's defaults."""

    max_tokens: int | None = _field(_COUNT)
    temperature: float | None = _field(number(float, 0, 100))
    top_p: float | None = _field(Rule(float, "a number above 0, up to 1", strict=True, gt=0, le=1))
    top_k: int | None = _field(number(int, -1, 2**31 - 1))
    min_p: float | None = _field(number(float, 0, 1))
    seed: int | None = _field(number(int, -(2**63), 2**64 - 1))
    n: int = _field(number(int, 1, MAX_CHOICES), default=1)
    stop: str | Sequence[str] = _field(_STOPS, default=())
    stop_token_ids: Sequence[int] = _field(Rule(tuple[_Token, ...], "a list of ids"), default=())
    ignore_eos: bool = _field(Rule(bool, "true or false", strict=True), default=False)
    logit_bias: Mapping[int, float] = field(default_factory=dict, metadata={"rule": _BIASES})
    presence_penalty: float = _field(number(float, -2, 2), default=0.0)
    frequency_penalty: float = _field(number(float, -2, 2), default=0.0)
    repetition_penalty: float | None = _field(number(float, 0.01, 100))
    logprobs: int | None = _field(number(int, 0, MAX_LOGPROBS))
    prompt_logprobs: int | None = _field(number(int, 0, MAX_LOGPROBS))
    priority: int = _field(number(int, -(2**63), 2**63 - 1), default=0)
    json_schema: Any = _field(Rule(dict, "a JSON Schema object or a pydantic model", _schema_of))
    regex: str | None = _field(Rule(_Text, "a regular expression"))
    choice: Sequence[str] | None = _field(Rule(tuple[_Text, ...], "a list of texts", min_length=1))
    thinking_token_budget: int | None = _field(_COUNT)
    lora: str | None = _field(Rule(_Text, "an adapter's name"))

    def __post_init__(self) -> None:
        values = vars(self)  # written directly, since the class is frozen
        for own in fields(SamplingParams):
            if values[own.name] is None and own.default is not MISSING:
                values[own.name] = own.default
            elif values[own.name] is not own.default:
                try:
                    values[own.name] = own.metadata["rule"].check(own.name, values[own.name])
                except ValueError as error:
                    raise RequestError(str(error), param=own.name) from None
        given = [name for name in ("json_schema", "regex", "choice") if values[name] is not None]
        if given and len(given := given + ["ignore_eos"] * self.ignore_eos) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be used together", param=given[0])


@dataclass(kw_only=True)
class Choice:
    """One continuation. `top_logprobs` has a mapping from token ids for each output token."""

    text: str = ""
    reasoning: str = ""  # what a thinking model wrote before its answer to a conversation
    reasoning_tokens: int = 0
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


@dataclass(kw_only=True)
class Delta(Choice):
    """What one step added to the choice numbered `choice`."""

    choice: int = 0


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Seconds from a request's arrival to its admission, its first token and its end."""

    queued: float = 0.0
    first_token: float = 0.0
    total: float = 0.0
    longest_gap: float = 0.0


@dataclass(kw_only=True)
class Result:
    """A finished request. The first choice's fields can be read straight from it."""

    index: int
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    cached_tokens: int = 0
    timings: Timings = Timings()
    error: str | None = None
    choices: list[Choice] = field(default_factory=lambda: [Choice(finish_reason="error")])

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @property
    def logprobs(self) -> list[float] | None:
        return self.choices[0].logprobs

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        return self.choices[0].top_logprobs
