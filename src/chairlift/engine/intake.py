"""From a caller's prompt to a job. Every check is made here, on the caller's own thread."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from chairlift.cancellation import stop_if_cancelled
from chairlift.engine.job import Job
from chairlift.engine.texts import Texts
from chairlift.errors import RequestError, brief
from chairlift.models.model import Model
from chairlift.request import Prompt, SamplingParams, altered, listed
from chairlift.scheduling.sequence import Guide
from chairlift.text.bans import BadWords, Bans
from chairlift.text.grammar import Compiler, answer_rule
from chairlift.text.guide import GrammarGuide
from chairlift.text.lark import nested_rule
from chairlift.text.messages import normalise
from chairlift.text.reasoning import ReasoningSplitter, Thinking, thinking_after, thinking_within
from chairlift.text.tools.dialect import Dialect
from chairlift.text.tools.dialects import FALLBACK
from chairlift.text.tools.grammar import reply_grammar
from chairlift.text.variables import switch

MAX_CHARACTERS_PER_TOKEN = 32  # real text has about four
_TOO_LONG = "context_length_exceeded"

Variables = Mapping[str, Any]


class _Read(NamedTuple):
    """A prompt, and the form of what follows it."""

    tokens: list[int]
    dialect: Dialect = FALLBACK
    thinking: Thinking = Thinking.NO
    continued: bool = False  # the answer has begun in the prompt


class Intake:
    def __init__(self, model: Model, max_model_len: int, control_tokens: bool = False) -> None:
        """With `control_tokens`, a message that spells one gets it, as in a raw prompt."""
        self.model = model
        self.max_model_len = max_model_len
        self.adapters = {adapter.name: adapter.digest for adapter in model.graph.adapters}
        self._control_tokens = control_tokens
        self.texts = Texts(self)
        self._eos_ids = _eos_ids(model)
        self.compiler = Compiler(model.tokenizer, model.graph.vocabulary, self._eos_ids)
        self._bad_words = lru_cache(32)(partial(BadWords.spell, tokenizer=model.tokenizer))

    def job(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        variables: Variables | None = None,
        grammar: str | None = None,
    ) -> Job:
        """A `grammar` in Lark stands in for the constraint in `params`.

        Besides the template's own, `variables` may have `continue_final_message` and
        `add_special_tokens`.
        """
        stop_if_cancelled()
        self.model.require("generate")
        params, variables = self._complete(params), variables or {}
        read = self._truncated(self._read(prompt, variables), params)
        length = len(read.tokens)
        if not length:
            raise RequestError("the prompt is empty", param="prompt")
        if length + max(params.min_tokens, params.max_tokens != 0) > self.max_model_len:
            owed = f" and min_tokens is {params.min_tokens}" * bool(params.min_tokens)
            raise self._too_long(f"{length} tokens{owed}")
        wanted = self.max_model_len if params.max_tokens is None else params.max_tokens
        ends = _union(self._eos_ids, params.stop_token_ids)
        grammar = self._grammar(read, params, grammar)
        return Job(
            read.tokens,
            params,
            min(length + wanted, self.max_model_len),
            _union(frozenset(), params.stop_token_ids) if params.ignore_eos else ends,
            partial(ReasoningSplitter, read.thinking, read.dialect.markers, bool(grammar)),
            self._guides(read, params, variables, grammar, ends),
            self._namespace(params),
        )

    def tokenize(self, prompt: Prompt, variables: Variables | None = None) -> list[int]:
        """The tokens that `job` would run, even where the context could not hold them."""
        return self._read(prompt, variables or {}).tokens

    def quote(self, text: str, own: bool = False) -> str:
        """A caller's text, on its way into a template."""
        return text if self._control_tokens else self.model.tokenizer.quote(text, own)

    def detokenize(self, ids: Iterable[int]) -> str:
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
            raise RequestError(f"tokens must be a list of ids, not {brief(ids)}", param="tokens")
        return self.model.tokenizer.decode(self.checked_ids(ids, "tokens"))

    def _read(self, prompt: Any, variables: Variables) -> _Read:
        if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Mapping):
            raise RequestError(
                f"a prompt is text, token ids or a list of messages, not {brief(prompt)}",
                param="prompt",
            )
        items = [] if isinstance(prompt, str) else list(listed(prompt, "prompt"))
        if items and isinstance(items[0], Mapping):
            return self._read_conversation(items, variables)
        if switch(variables, "continue_final_message"):
            raise RequestError(
                "continue_final_message needs a list of messages", param="continue_final_message"
            )
        if isinstance(prompt, str):
            return _Read(self.encode(prompt, switch(variables, "add_special_tokens", bool(prompt))))
        if len(items) > self._most_characters:
            raise self._too_long(f"{len(items)} tokens")
        return _Read(self.checked_ids(items, "prompt"))

    def _read_conversation(self, messages: list[Any], variables: Variables) -> _Read:
        template, size = self.model.template, 0

        def quote(text: str, own: bool) -> str:
            nonlocal size  # counted on the way in, so that no huge prompt is rendered
            if (size := size + len(text)) > 2 * self._most_characters:  # old reasoning is dropped
                raise self._too_long(f"over {size} characters")
            return self.quote(text, own)

        text, dialect = template.render(messages, variables, quote), template.dialect(variables)
        tokens = self.encode(text, switch(variables, "add_special_tokens"))
        markers = dialect.markers
        if switch(variables, "continue_final_message"):
            said = quote(normalise(messages[-1:])[0]["content"], True)
            return _Read(tokens, dialect, thinking_within(said, markers), continued=True)
        able = markers.closing in template.source(variables) or (
            dialect.thinks_unasked and markers.closing in self.model.tokenizer.added
        )
        return _Read(tokens, dialect, thinking_after(text, markers, able))

    def _truncated(self, read: _Read, params: SamplingParams) -> _Read:
        keep = params.truncate_prompt_tokens
        if keep == -1:
            answer = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
            if (keep := self.max_model_len - answer) < 1:
                raise RequestError(
                    f"truncate_prompt_tokens of -1 would keep nothing: {answer} tokens of output "
                    f"fill the context of {self.max_model_len}",
                    param="truncate_prompt_tokens",
                )
        if keep is None or keep >= len(read.tokens):
            return read
        if params.truncation_side == "right":
            return _Read(read.tokens[:keep])  # what the template wrote last is gone
        return read._replace(tokens=read.tokens[-keep:])

    def _grammar(self, read: _Read, params: SamplingParams, given: str | None) -> str | None:
        own = params.grammar and nested_rule(params.grammar)
        if given and own and own not in given:
            raise RequestError("grammar cannot be used together with these tools", param="grammar")
        if given is None and (rule := own or answer_rule(params)):
            dialect = FALLBACK if read.continued else read.dialect  # whose header is written
            return reply_grammar(dialect, self.model.tokenizer.added, rule)
        return given

    def _guides(
        self,
        read: _Read,
        params: SamplingParams,
        variables: Variables,
        grammar: str | None,
        ends: frozenset[int],
    ) -> list[Guide]:
        """One for each choice, or none."""
        tokens, dialect, thinking, _ = read
        vocabulary, budget = self.model.graph.vocabulary, params.thinking_token_budget
        if dialect.thinks_unasked and variables.get("enable_thinking") is False:
            budget = 0
        guides: list[Guide] = []
        if grammar or (budget is not None and thinking is not Thinking.NO):
            compiled = self.compiler.compile(grammar) if grammar else None
            model = (self.model.tokenizer, vocabulary, self._eos_ids)
            guides = [
                GrammarGuide(*model, compiled, thinking, budget, len(tokens), dialect.markers)
                for _ in range(params.n)
            ]
        if params.min_tokens or params.bad_words:
            bans = (vocabulary, len(tokens), self._bad_words(params.bad_words), ends)
            inner: Iterable[Guide | None] = guides or repeat(None, params.n)
            return [Bans(each, *bans, params.min_tokens) for each in inner]
        return guides

    def _namespace(self, params: SamplingParams) -> bytes:
        """The adapter comes first, so that sorting brings the rows that share one together."""
        salt = params.cache_salt and b"salt" + hashlib.sha256(params.cache_salt.encode()).digest()
        return self.adapters.get(params.lora or "", b"") + (salt or b"")

    @property
    def _most_characters(self) -> int:
        return max(MAX_CHARACTERS_PER_TOKEN * self.max_model_len, 2**18)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        stop_if_cancelled()
        if len(text) > self._most_characters:
            raise self._too_long(f"{len(text)} characters")
        tokens = self.model.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return self.checked_ids(tokens, "prompt")

    def checked_ids(self, tokens: Iterable[Any], param: str) -> list[int]:
        size, ids = self.model.graph.vocabulary, list(tokens)
        if set(map(type, ids)) <= {int} and 0 <= min(ids, default=0) <= max(ids, default=0) < size:
            return ids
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
        defaults = self.model.sampling_defaults
        unset = {name: value for name, value in defaults.items() if getattr(params, name) is None}
        if suppressed := defaults.get("logit_bias"):
            unset["logit_bias"] = {**suppressed, **params.logit_bias}
        temperature = unset.get("temperature") or params.temperature or 0.0
        # The first is no different from greedy, and its inverse may overflow.
        if 0 < temperature < 1e-5 or unset.get("top_p", params.top_p) == 0:
            unset["temperature"] = 0.0
        return altered(params, **unset)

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


@lru_cache(maxsize=32)
def _union(ids: frozenset[int], more: Iterable[int]) -> frozenset[int]:
    """One set for all of a request's prompts."""
    return ids.union(more)


def _eos_ids(model: Model) -> frozenset[int]:
    """The config's, as the dialect corrects them. The model's own stay, for its fingerprint."""
    stops, markup = (
        {model.tokenizer.added.get(token, -1) for token in tokens}
        for tokens in (model.template.stops, model.template.markup)
    )
    return frozenset(i for i in (model.eos_ids | stops) - markup if 0 <= i < model.graph.vocabulary)
