"""What a caller asks for, and what comes back."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from chairlift.errors import RequestError, brief
from chairlift.options import option, options_of
from chairlift.validation import Rule, number

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Conversation
Task = Literal["generate", "embed", "rerank"]

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_IDS = 4096  # in stop_token_ids, and in logit_bias
MAX_BAD_WORDS = 1024
MAX_WORD_LENGTH = 128
MAX_OPTIONS = 65536  # in choice
MAX_SALT = 1024
MAX_GRAMMAR = 65536  # characters

CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")

_SHOWN = ("text", "reasoning", "tool_calls", "finish_reason")  # of a choice, in a repr


def _schema_of(model: Any) -> Any:
    """Pydantic lets unknown fields through, and a language model would invent them without end."""
    if not hasattr(model, "model_json_schema"):
        return model
    schema = model.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


_Token = Annotated[int, number(int, 0, 2**63 - 1)]
_Text = Annotated[str, Rule(str, strict=True, min_length=1)]
_STOPS = Rule(
    tuple[Annotated[str, Rule(_Text, max_length=MAX_STOP_LENGTH)], ...],
    f"at most {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH:,} characters",
    lambda stop: [stop] if isinstance(stop, str) else stop,
    max_length=MAX_STOPS,
)
_Biases = dict[_Token, Annotated[float, number(float, -100, 100)]]
_BIASES = Rule(
    _Biases,
    f"a mapping from at most {MAX_IDS:,} token ids to numbers from -100 to 100",
    lambda biases: biases or {},
    max_length=MAX_IDS,
)
_IDS = Rule(tuple[_Token, ...], f"a list of at most {MAX_IDS:,} ids", max_length=MAX_IDS)
_OPTIONS = Rule(
    tuple[_Text, ...],
    f"a list of 1 to {MAX_OPTIONS:,} texts",
    min_length=1,
    max_length=MAX_OPTIONS,
    fail_fast=True,
)
_WORDS = Rule(
    tuple[Annotated[str, Rule(_Text, max_length=MAX_WORD_LENGTH, pattern=r"\S")], ...],
    f"a list of at most {MAX_BAD_WORDS:,} words of 1 to {MAX_WORD_LENGTH} characters",
    max_length=MAX_BAD_WORDS,
)
_SALT = Rule(_Text, f"a text of 1 to {MAX_SALT:,} characters", max_length=MAX_SALT)
_GRAMMAR = Rule(
    _Text, f"Lark or GBNF of at most {MAX_GRAMMAR:,} characters", max_length=MAX_GRAMMAR
)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. Sampling values left as None come from the model's defaults."""

    max_tokens: int | None = option(None, "most tokens in an answer")
    temperature: float | None = option(None, "0 is greedy", most=100)
    top_p: float | None = option(None, "keep the likeliest tokens up to this mass", most=1)
    top_k: int | None = option(None, "keep this many tokens", least=-1, most=2**31 - 1)
    min_p: float | None = option(None, "drop tokens this much less likely than the best", most=1)
    seed: int | None = option(None, "makes sampling repeatable", least=-(2**63), most=2**64 - 1)
    n: int = option(1, least=1, most=MAX_CHOICES)
    stop: str | Sequence[str] = option(
        (), "ends an answer; repeatable", rule=_STOPS, metavar="TEXT"
    )
    stop_token_ids: Sequence[int] = option((), rule=_IDS)
    ignore_eos: bool = option(False, "never end early", negatable=False)
    logit_bias: Mapping[int, float] = option({}, rule=_BIASES)
    presence_penalty: float = option(
        0.0, "lowers tokens that the answer already has", least=-2, most=2
    )
    frequency_penalty: float = option(
        0.0, "the same, for each time that it has them", least=-2, most=2
    )
    repetition_penalty: float | None = option(
        None, "divides the logits of tokens seen so far", least=0.01, most=100
    )
    logprobs: int | None = option(None, most=MAX_LOGPROBS)
    prompt_logprobs: int | None = option(None, most=MAX_LOGPROBS)
    priority: int = option(0, least=-(2**63))
    json_schema: Any = option(
        None, rule=Rule(dict, "a JSON Schema object or a pydantic model", _schema_of)
    )
    regex: str | None = option(None, rule=Rule(_Text, "a regular expression"))
    choice: Sequence[str] | None = option(None, rule=_OPTIONS)
    thinking_token_budget: int | None = option(None)
    lora: str | None = option(None, rule=Rule(_Text, "an adapter's name"))
    cache_salt: str | None = option(None, rule=_SALT)
    min_tokens: int = option(0)
    bad_words: Sequence[str] = option((), rule=_WORDS)
    include_stop_str_in_output: bool = option(False)
    skip_special_tokens: bool = option(True)
    truncate_prompt_tokens: int | None = option(None, least=-1, most=2**31 - 1)
    truncation_side: str | None = option(None, choices=("left", "right"))
    grammar: str | None = option(None, rule=_GRAMMAR)

    def __post_init__(self) -> None:
        values = vars(self)  # written directly, since the class is frozen
        for name, declared in options_of(SamplingParams).items():
            if values[name] is declared.default:
                continue
            try:
                value = values[name]
                values[name] = copy(declared.default) if value is None else declared.check(value)
            except ValueError as error:
                raise RequestError(str(error), param=name) from None
        given = [name for name in CONSTRAINTS if values[name] is not None]
        if given and self.ignore_eos:
            given.append("ignore_eos")
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be used together", param=given[0])
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens must be at most max_tokens, {self.max_tokens}, not {self.min_tokens}",
                param="min_tokens",
            )
        if self.truncate_prompt_tokens == 0:
            raise RequestError(
                "truncate_prompt_tokens must be 1 or more, or -1 for what fits, not 0",
                param="truncate_prompt_tokens",
            )
        if self.truncation_side and self.truncate_prompt_tokens is None:
            raise RequestError(
                "truncation_side needs truncate_prompt_tokens", param="truncation_side"
            )


def listed(items: Any, name: str) -> Iterable[Any]:
    """A caller's prompts or texts. One text given bare counts as a list of one."""
    if isinstance(items, str):
        return [items]
    if not isinstance(items, Iterable) or isinstance(items, bytes | Mapping):
        raise RequestError(f"{name} must be a list, not {brief(items)}", param=name)
    if hasattr(items, "columns"):  # which would give the names of its columns
        raise RequestError(f'{name} must be one column of a table, as in table["text"]', param=name)
    return items


def altered(params: SamplingParams, **trusted: Any) -> SamplingParams:
    """Like `dataclasses.replace`, without checking every field again."""
    vars(params := copy(params)).update(trusted)
    return params


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for. A later message with its result repeats the `id`."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(12), compare=False)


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
    stop_reason: str | int | None = None  # which of `stop` or `stop_token_ids` ended it
    tool_calls: list[ToolCall] = field(default_factory=list)  # which `text` leaves out

    def __post_init__(self) -> None:
        # Where in the model's answer `text` is from, if parts may have been taken out of it.
        self._spans: list[range] | None = None

    def __repr__(self) -> str:
        return _summary(self, *_SHOWN)


@dataclass(kw_only=True)
class Delta(Choice):
    """What one step added to the choice numbered `choice`."""

    choice: int = 0

    def __repr__(self) -> str:
        return _summary(self, "choice", *_SHOWN)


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

    def __repr__(self) -> str:
        if len(self.choices) > 1:
            return f"Result(index={self.index}, choices={self.choices})"
        return _summary(self, "index", *_SHOWN, "error")

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @property
    def stop_reason(self) -> str | int | None:
        return self.choices[0].stop_reason

    @property
    def logprobs(self) -> list[float] | None:
        return self.choices[0].logprobs

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        return self.choices[0].top_logprobs


def _summary(result: Choice | Result, *names: str) -> str:
    """Those fields that have something to say, with the middle of a long text left out."""
    values = {name: getattr(result, name) for name in names}
    shown = [
        f"{name}={brief(value) if isinstance(value, str) else value}"
        for name, value in values.items()
        if name == "text" or value not in (None, "", [])
    ]
    return f"{type(result).__name__}({', '.join(shown)})"
