"""From a caller's prompt to a job. Every check is made here, on the caller's own thread."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from chairlift.engine.job import Job
from chairlift.errors import RequestError, brief
from chairlift.models.model import Model
from chairlift.request import Prompt, SamplingParams
from chairlift.text.grammar import Compiler, answer_rule
from chairlift.text.guide import GrammarGuide
from chairlift.text.reasoning import ReasoningSplitter, Thinking, thinking_after
from chairlift.text.tools.dialect import Dialect
from chairlift.text.tools.dialects import FALLBACK
from chairlift.text.tools.grammar import reply_grammar

MAX_CHARACTERS_PER_TOKEN = 32  # real text has about four
_TOO_LONG = "context_length_exceeded"


class Intake:
    def __init__(self, model: Model, max_model_len: int) -> None:
        self.model = model
        self.max_model_len = max_model_len
        self.adapters = {adapter.name: adapter.digest for adapter in model.graph.adapters}
        self._eos_ids = _eos_ids(model)
        self.compiler = Compiler(model.tokenizer, model.graph.vocabulary, self._eos_ids)

    def job(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        variables: Mapping[str, Any] | None = None,
        grammar: str | None = None,
    ) -> Job:
        """A `grammar` in Lark stands in for the constraint in `params`."""
        params, variables = self._complete(params), variables or {}
        tokens, dialect, thinking = self._read(prompt, variables)
        if not tokens:
            raise RequestError("the prompt is empty", param="prompt")
        if len(tokens) + (params.max_tokens != 0) > self.max_model_len:
            raise self._too_long(f"{len(tokens)} tokens")
        wanted = self.max_model_len if params.max_tokens is None else params.max_tokens
        limit = min(len(tokens) + wanted, self.max_model_len)
        model = self.model
        stop_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos else self._eos_ids
        )

        if grammar is None and (rule := answer_rule(params)):
            grammar = reply_grammar(dialect, model.tokenizer.added, rule)
        budget, guides = params.thinking_token_budget, []
        if dialect.thinks_unasked and variables.get("enable_thinking") is False:
            budget = 0
        if grammar or (budget is not None and thinking is not Thinking.NO):
            matcher = self.compiler.compile(grammar) if grammar else None
            vocabulary = (model.tokenizer, model.graph.vocabulary, self._eos_ids)
            guides = [
                GrammarGuide(*vocabulary, matcher, thinking, budget, len(tokens), dialect.markers)
                for _ in range(params.n)
            ]
        splitter = partial(ReasoningSplitter, thinking, dialect.markers, constrained=bool(grammar))
        return Job(
            tokens,
            params,
            limit,
            stop_ids,
            splitter,
            guides,
            self.adapters.get(params.lora or "", b""),
        )

    def _read(
        self, prompt: Any, variables: Mapping[str, Any]
    ) -> tuple[list[int], Dialect, Thinking]:
        if isinstance(prompt, str):
            return self.encode(prompt, add_special_tokens=bool(prompt)), FALLBACK, Thinking.NO
        if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Mapping):
            raise RequestError(
                f"a prompt is text, token ids or a list of messages, not {brief(prompt)}",
                param="prompt",
            )
        items, template = list(prompt), self.model.template
        if items and isinstance(items[0], Mapping):
            text, dialect = template.render(items, variables), template.dialect(variables)
            closing = dialect.markers.closing
            able = closing in template.source(variables) or (
                dialect.thinks_unasked and closing in self.model.tokenizer.added
            )
            return self.encode(text, False), dialect, thinking_after(text, dialect.markers, able)
        if len(items) > self.max_model_len:
            raise self._too_long(f"{len(items)} tokens")
        return self.checked_ids(items, "prompt"), FALLBACK, Thinking.NO

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > max(MAX_CHARACTERS_PER_TOKEN * self.max_model_len, 2**18):
            raise self._too_long(f"{len(text)} characters")
        tokens = self.model.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return self.checked_ids(tokens, "prompt")

    def checked_ids(self, tokens: Iterable[Any], param: str) -> list[int]:
        size, ids = self.model.graph.vocabulary, list(tokens)
        for token in ids:
            whole = type(token) is int or isinstance(token, np.integer)
            if not whole or not 0 <= token < size:
                raise RequestError(
                    f"{param} has the token id {brief(token)}, and this model's ids are the whole "
                    f"numbers from 0 to {size - 1}",
                    param=param,
                )
        return list(map(int, ids))

    def _complete(self, params: SamplingParams | None) -> SamplingParams:
        if params is None:
            params = SamplingParams()
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {brief(params)}")
        if params.lora and params.lora not in self.adapters:
            known = f"these are: {', '.join(self.adapters)}" if self.adapters else "none is"
            raise RequestError(
                f"the adapter {brief(params.lora)} is not loaded; {known}", param="lora"
            )
        self.checked_ids(params.logit_bias, "logit_bias")
        self.checked_ids(params.stop_token_ids, "stop_token_ids")
        defaults = self.model.sampling_defaults.items()
        unset = {name: value for name, value in defaults if getattr(params, name) is None}
        temperature = unset.get("temperature") or params.temperature or 0.0
        if 0 < temperature < 1e-5:  # no different from greedy, and its inverse may overflow
            unset["temperature"] = 0.0
        return replace(params, **unset)

    def _too_long(self, size: str) -> RequestError:
        limit = self.max_model_len
        cause = (
            "" if limit == self.model.graph.context else " (set by max_model_len or the KV pool)"
        )
        return RequestError(
            f"the prompt is too long: it has {size}, and the context holds {limit} tokens of "
            f"prompt and output together{cause}",
            param="prompt",
            code=_TOO_LONG,
        )


def _eos_ids(model: Model) -> frozenset[int]:
    """The config's, as the dialect corrects them. The model's own stay, for its fingerprint."""
    stops, markup = (
        {model.tokenizer.added.get(token, -1) for token in tokens}
        for tokens in (model.template.stops, model.template.markup)
    )
    return frozenset(i for i in (model.eos_ids | stops) - markup if 0 <= i < model.graph.vocabulary)
