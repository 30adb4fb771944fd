"""All that is needed to make a model's requests and to read its answers, without its weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from chairlift.chat.gallery import BLIND, Viewer
from chairlift.chat.template import ChatTemplate
from chairlift.errors import RequestError, brief
from chairlift.request import Task
from chairlift.text.tokenizer import Tokenizer

_NO_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}


@dataclass(frozen=True, kw_only=True)
class HeadDescription:
    """Of a model that gives vectors."""

    prompts: Mapping[str, str] = field(default_factory=dict)  # to put before a text, by name
    default_prompt: str = ""
    pair_template: str | None = None  # with {query}, {document} and perhaps {instruction}
    needs_template: bool = False  # it scores a pair by answering yes or no
    normalises: bool = False
    raw_scores: bool = False  # whether its makers leave the sigmoid out


@dataclass(frozen=True, kw_only=True)
class ModelOutline:
    """What a list of models says of one. It is known without loading it."""

    root: str  # the checkpoint's name
    task: Task
    family: str
    format: str  # safetensors or gguf
    precision: str  # of its files
    parameters: int
    bytes: int  # of the files with its weights
    modified: float  # their time, in seconds since 1970
    context: int
    width: int  # of its hidden states, or of its vectors
    vocabulary: int
    chat_template: str | None
    thinks: bool
    sees: bool

    @property
    def parameter_size(self) -> str:
        millions = self.parameters / 1e6
        return f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.3g}M"


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelDescription:
    """It can be pickled."""

    name: str  # as requests give it, and unique in its engine
    root: str  # the checkpoint's name
    task: Task
    vocabulary: int
    width: int  # of its output
    context: int  # the most that the checkpoint allows
    max_model_len: int
    outline: ModelOutline

    tokenizer: Tokenizer
    template: ChatTemplate
    control_tokens: bool  # a message that spells one gets it, as in a raw prompt
    adapters: Mapping[str, bytes]  # the digest of each
    adapter_templates: Mapping[str, ChatTemplate]
    head: HeadDescription
    viewer: Viewer = BLIND

    # What its makers want of every answer.
    eos_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    stop: tuple[str, ...]
    logit_bias: Mapping[int, float]
    banned_runs: tuple[tuple[int, ...], ...]

    @property
    def has_own_sampling(self) -> bool:
        return not _NO_SAMPLING.items() <= self.sampling_defaults.items()

    def require(self, task: Task) -> None:
        if task != self.task:
            raise RequestError(
                f"{self.name} cannot {task}: it is a model to {self.task} with", param="model"
            )

    def template_for(self, lora: str | None) -> ChatTemplate:
        """An adapter is tuned on the template that was saved with it."""
        return self.adapter_templates.get(lora or "", self.template)

    def quote(self, text: str, by_model: bool = False) -> str:
        """A caller's text, on its way into a template. An earlier answer is `by_model`."""
        return text if self.control_tokens else self.tokenizer.quote(text, by_model)

    def checked_ids(self, tokens: Iterable[Any], param: str) -> list[int]:
        size, ids = self.vocabulary, list(tokens)
        if set(map(type, ids)) <= {int} and 0 <= min(ids, default=0) <= max(ids, default=0) < size:
            return ids
        for token in ids:
            whole = isinstance(token, Integral) and not isinstance(token, bool)
            if not whole or not 0 <= token < size:
                raise RequestError(
                    f"{param} has the token id {brief(token)}, and this model's ids are the whole "
                    f"numbers from 0 to {size - 1}",
                    param=param,
                )
        return list(map(int, ids))
