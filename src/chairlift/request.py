"""What a caller asks for, and what comes back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NoReturn

from chairlift.errors import RequestError, brief

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Conversation

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

# name: (whole number, least, most)
_RANGES: dict[str, tuple[bool, float, float]] = {
    "max_tokens": (True, 0, 2**63 - 1),
    "temperature": (False, 0, 100),
    "top_p": (False, 0, 1),
    "top_k": (True, -1, 2**31 - 1),
    "min_p": (False, 0, 1),
    "seed": (True, -(2**63), 2**64 - 1),
    "n": (True, 1, MAX_CHOICES),
    "presence_penalty": (False, -2, 2),
    "frequency_penalty": (False, -2, 2),
    "repetition_penalty": (False, 0.01, 100),
    "logprobs": (True, 0, MAX_LOGPROBS),
    "prompt_logprobs": (True, 0, MAX_LOGPROBS),
    "thinking_token_budget": (True, 0, 2**63 - 1),
    "priority": (True, -(2**63), 2**63 - 1),
}


def _refuse(name: str, expected: str, value: object) -> NoReturn:
    raise RequestError(f"{name} must be {expected}, not {brief(value)}", param=name)


def _number(name: str, value: Any, whole: bool, least: float, most: float) -> Any:
    kind = Integral if whole else Real
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        bounds = f"from {least:,} to {most:,}" if most < 2**31 - 1 else f"of {least:,} or more"
        fits = " that fits in 64 bits" if most > 2**31 else ""
        noun = "a whole number" if whole else "a number"
        _refuse(name, noun + fits if least < -2 else f"{noun} {bounds}", value)
    return int(value) if whole else float(value)  # type: ignore[call-overload]


def _items(name: str, value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        _refuse(name, "a list", value)
    return tuple(value)


def _schema_of(model: Any) -> dict[str, Any]:
    """Pydantic lets unknown fields through, and a language model would invent them without end."""
    schema = model.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. Sampling values left as None come from the model's defaults."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    priority: int = 0
    json_schema: Any = None  # a JSON Schema, or a pydantic model
    regex: str | None = None
    choice: Sequence[str] | None = None
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        values = vars(self)  # written directly, since the class is frozen
        for name, bounds in _RANGES.items():
            if values[name] is None:
                values[name] = getattr(SamplingParams, name)
            else:
                values[name] = _number(name, values[name], *bounds)
        if self.top_p == 0:
            _refuse("top_p", "above 0", self.top_p)
        if not isinstance(self.ignore_eos, bool):
            _refuse("ignore_eos", "true or false", self.ignore_eos)
        values["stop"] = self._stops()
        self._check_constraint()
        values["stop_token_ids"] = tuple(
            _number("stop_token_ids", token, True, 0, math.inf)
            for token in _items("stop_token_ids", self.stop_token_ids)
        )
        if not isinstance(bias := self.logit_bias or {}, Mapping):
            _refuse("logit_bias", "a mapping from token ids to numbers", bias)
        values["logit_bias"] = {
            _number("logit_bias", token, True, 0, math.inf): _number(
                "logit_bias", amount, False, -100, 100
            )
            for token, amount in bias.items()
        }

    def _check_constraint(self) -> None:
        values = vars(self)
        given = [name for name in ("json_schema", "regex", "choice") if values[name] is not None]
        if given and len(given := given + ["ignore_eos"] * self.ignore_eos) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be used together", param=given[0])
        if hasattr(self.json_schema, "model_json_schema"):
            values["json_schema"] = _schema_of(self.json_schema)
        if not isinstance(self.json_schema, Mapping | None):
            _refuse("json_schema", "a JSON Schema object or a pydantic model", self.json_schema)
        if self.regex is not None and not (isinstance(self.regex, str) and self.regex):
            _refuse("regex", "a regular expression", self.regex)
        if self.choice is not None:
            values["choice"] = options = _items("choice", self.choice)
            if not options or not all(isinstance(option, str) and option for option in options):
                _refuse("choice", "a list of texts", self.choice)

    def _stops(self) -> tuple[str, ...]:
        stops = (self.stop,) if isinstance(self.stop, str) else _items("stop", self.stop)
        if len(stops) > MAX_STOPS:
            _refuse("stop", f"at most {MAX_STOPS} strings", len(stops))
        for stop in stops:
            if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
                _refuse("stop", f"text of 1 to {MAX_STOP_LENGTH:,} characters", stop)
        return stops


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
