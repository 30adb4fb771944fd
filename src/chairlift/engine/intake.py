"""From a caller's prompt to a job. Every check is made here, on the caller's own thread."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, partial
from itertools import repeat
from typing import Any

import numpy as np

from chairlift.cancellation import stop_if_cancelled
from chairlift.engine.job import Job
from chairlift.engine.texts import Texts
from chairlift.errors import ContextError, RequestError, brief
from chairlift.memo import client_cache
from chairlift.models.model import Model
from chairlift.request import Prompt, SamplingParams, altered, listed
from chairlift.scheduling.sequence import Guide
from chairlift.text.bans import BadWords, Bans
from chairlift.text.grammar import Compiler
from chairlift.text.guide import GrammarGuide
from chairlift.text.messages import normalise
from chairlift.text.reasoning import ReasoningSplitter, Thinking, thinking_after, thinking_within
from chairlift.text.reply import RAW, ReplyForm
from chairlift.text.tools.calling import NO_CALLS, Calling
from chairlift.text.variables import switch

MAX_CHARACTERS_PER_TOKEN = 32
MAX_COUNTED = 2**18  # tokens of a text that is only tokenised, unless the context is longer
_CHARACTERS_PER_TOKEN = 4  # of real text

Variables = Mapping[str, Any]
_Encode = Callable[[str, bool], list[int]]
_Read = tuple[list[int], ReplyForm]  # a prompt, and what is to follow it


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
        self._turn_ids = lru_cache(4)(self._only_between)
        spell = partial(BadWords.spell, tokenizer=model.tokenizer, runs=model.rules.banned_runs)
        self._bad_words = client_cache(32)(spell)

    def job(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        variables: Variables | None = None,
        calling: Calling = NO_CALLS,
    ) -> Job:
        """Besides the template's own, `variables` may have `continue_final_message` and
        `add_special_tokens`. Its `tools` are shown to the model, and those of `calling` are read.
        """
        stop_if_cancelled()
        self.model.require("generate")
        params, variables = self._complete(params), variables or {}
        read = self._read(
            prompt, variables, calling, params.lora, partial(self.encode, params=params)
        )
        tokens, form = self._truncated(*read, params)
        length = len(tokens)
        if not length:
            raise RequestError("the prompt is empty", param="prompt")
        if length + max(params.min_tokens, params.max_tokens != 0) > self.max_model_len:
            owed = f" and min_tokens is {params.min_tokens}" * bool(params.min_tokens)
            raise self._too_long(f"{length} tokens{owed}", length)
        wanted = self.max_model_len if params.max_tokens is None else params.max_tokens
        ends = _union(self._eos_ids, form.turn_ids)
        grammar = form.grammar(params, self.model.tokenizer.added)
        return Job(
            tokens,
            params,
            min(length + wanted, self.max_model_len),
            _union(frozenset() if params.ignore_eos else ends, params.stop_token_ids),
            partial(ReasoningSplitter, form.thinking, form.markers, form.constrains(params)),
            self._guides(length, form, params, variables, grammar, ends),
            self.adapters.get(params.lora or "", b""),
            form,
        )

    def tokenize(
        self,
        prompt: Prompt,
        variables: Variables | None = None,
        calling: Calling = NO_CALLS,
        lora: str | None = None,
    ) -> list[int]:
        """The tokens that `job` would run, even where the context could not hold them."""
        return self._read(prompt, variables or {}, calling, lora, self.encode)[0]

    def quote(self, text: str, own: bool = False) -> str:
        """A caller's text, on its way into a template."""
        return text if self._control_tokens else self.model.tokenizer.quote(text, own)

    def detokenize(self, ids: Iterable[int]) -> str:
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
            raise RequestError(f"tokens must be a list of ids, not {brief(ids)}", param="tokens")
        return self.model.tokenizer.decode(self.checked_ids(ids, "tokens"))

    def _read(
        self, prompt: Any, variables: Variables, calling: Calling, lora: str | None, encode: _Encode
    ) -> _Read:
        if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Mapping):
            raise RequestError(
                f"a prompt is text, token ids or a list of messages, not {brief(prompt)}",
                param="prompt",
            )
        items = [] if isinstance(prompt, str) else list(listed(prompt, "prompt"))
        if items and isinstance(items[0], Mapping):
            return self._read_conversation(items, variables, calling, lora, encode)
        for name in ("tools", "continue_final_message"):
            if variables.get(name):
                raise RequestError(f"{name} needs a list of messages as the prompt", param=name)
        if isinstance(prompt, str):
            special = switch(variables, "add_special_tokens", bool(prompt))
            return encode(prompt, special), RAW
        if len(items) > self._most_characters:
            raise self._too_long(f"{len(items)} tokens", len(items))
        return self.checked_ids(items, "prompt"), RAW

    def _read_conversation(
        self,
        messages: list[Any],
        variables: Variables,
        calling: Calling,
        lora: str | None,
        encode: _Encode,
    ) -> _Read:
        template, size = self.model.template_for(lora), 0

        def quote(text: str, own: bool) -> str:
            nonlocal size  # counted on the way in, so that no huge prompt is rendered
            if (size := size + len(text)) > 2 * self._most_characters:  # old reasoning is dropped
                raise self._too_long(f"over {size} characters", size // _CHARACTERS_PER_TOKEN)
            return self.quote(text, own)

        if calling.tools:
            messages, variables = template.with_readable_tools(messages, variables)
        text = template.render(messages, variables, quote)
        tokens = encode(text, switch(variables, "add_special_tokens"))
        dialect, markers = template.dialect(variables), template.markers(variables)
        reasons = template.reasons(variables, self.model.tokenizer.added)
        if continued := switch(variables, "continue_final_message"):
            thinking = thinking_within(normalise(messages[-1:])[0]["content"], markers)
        else:
            thinking = thinking_after(text, markers, reasons)
        turn_ids = self._turn_ids(*template.turn_marks(variables))
        return tokens, ReplyForm(dialect, markers, reasons, thinking, continued, calling, turn_ids)

    def _only_between(self, between: str, within: str) -> frozenset[int]:
        """The special tokens that a template writes between two turns, and not within one."""
        tokenizer = self.model.tokenizer
        outer, inner = (tokenizer.encode(t, add_special_tokens=False) for t in (between, within))
        ids = tokenizer.special_ids.intersection(outer).difference(inner)
        return frozenset(token for token in ids if token < self.model.graph.vocabulary)

    def _truncated(self, tokens: list[int], form: ReplyForm, params: SamplingParams) -> _Read:
        keep = params.truncate_prompt_tokens
        if keep == -1:
            answer = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
            if (keep := self.max_model_len - answer) < 1:
                raise RequestError(
                    f"truncate_prompt_tokens of -1 would keep nothing: {answer} tokens of output "
                    f"fill the context of {self.max_model_len}",
                    param="truncate_prompt_tokens",
                )
        if keep is None or keep >= len(tokens):
            return tokens, form
        if params.truncation_side == "right":  # what the template wrote last is gone
            return tokens[:keep], ReplyForm(form.dialect, calling=form.calling, continued=True)
        if keep > 1 and tokens[:1] == self._bos:  # without which some models are much worse
            return tokens[:1] + tokens[1 - keep :], form
        return tokens[-keep:], form

    def _guides(
        self,
        length: int,
        form: ReplyForm,
        params: SamplingParams,
        variables: Variables,
        grammar: str | None,
        ends: frozenset[int],
    ) -> list[Guide]:
        """One for each choice, or none."""
        vocabulary, budget = self.model.graph.vocabulary, params.thinking_token_budget
        if variables.get("enable_thinking") is False:  # which not every template heeds
            budget = 0
        guides: list[Guide] = []
        if grammar or form.reasons or form.thinking is not Thinking.NO:
            compiled = self.compiler.compile(grammar) if grammar else None
            model = (self.model.tokenizer, vocabulary, ends)
            guides = [
                GrammarGuide(*model, compiled, form.thinking, budget, length, form.markers)
                for _ in range(params.n)
            ]
        if params.min_tokens or params.bad_words or self.model.rules.banned_runs:
            ends = _union(ends, params.stop_token_ids)
            bans = (vocabulary, length, self._bad_words(params.bad_words), ends)
            inner: Iterable[Guide | None] = guides or repeat(None, params.n)
            return [Bans(each, *bans, params.min_tokens) for each in inner]
        return guides

    @cached_property
    def _bos(self) -> list[int]:
        """The token that the tokenizer puts before every text, if it does."""
        with_it, without = (
            self.model.tokenizer.encode("a", add_special_tokens=a) for a in (True, False)
        )
        return with_it[:1] if with_it[:1] != without[:1] else []

    @property
    def _most_characters(self) -> int:
        return max(MAX_CHARACTERS_PER_TOKEN * self.max_model_len, 2**18)

    def encode(
        self, text: str, add_special_tokens: bool, params: SamplingParams | None = None
    ) -> list[int]:
        """With `params` the text is a prompt to run. Without, it may exceed the context."""
        stop_if_cancelled()
        if len(text) > self._most_characters:
            raise self._too_long(f"{len(text)} characters", len(text) // _CHARACTERS_PER_TOKEN)
        tokenizer = self.model.tokenizer
        limit = self.max_model_len if params else max(self.max_model_len, MAX_COUNTED)
        if params and params.truncate_prompt_tokens is not None:
            text = tokenizer.clipped(text, limit, from_end=params.truncation_side != "right")
        elif size := tokenizer.overflow(text, limit):
            estimate = max(limit * len(text) // size, limit + 1)
            raise self._too_long(f"about {estimate} tokens", estimate)
        tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens)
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
        rules = self.model.rules
        if biases := {**rules.logit_bias, **defaults.get("logit_bias", {})}:
            unset["logit_bias"] = {**biases, **params.logit_bias}
        if rules.stop and not params.ignore_eos:
            unset["stop"] = (*params.stop, *rules.stop)
        temperature = unset.get("temperature") or params.temperature or 0.0
        # The first is no different from greedy, and its inverse may overflow.
        if 0 < temperature < 1e-5 or unset.get("top_p", params.top_p) == 0:
            unset["temperature"] = 0.0
        return altered(params, **unset)

    def _too_long(self, size: str, tokens: int) -> ContextError:
        limit = self.max_model_len
        cause = (
            "" if limit == self.model.graph.context else " (set by max_model_len or the KV pool)"
        )
        return ContextError(
            f"the prompt is too long: it has {size}, and the context holds {limit} tokens of "
            f"prompt and output together{cause}",
            tokens,
        )


@lru_cache(maxsize=32)
def _union(ids: frozenset[int], more: Iterable[int]) -> frozenset[int]:
    """One set for all of a request's prompts."""
    return ids.union(more)


def _eos_ids(model: Model) -> frozenset[int]:
    """The config's, as the dialect corrects them. The model's own stay, for its fingerprint."""
    templates, added = (model.template, *model.adapter_templates.values()), model.tokenizer.added
    stops = {added.get(token, -1) for template in templates for token in template.stops}
    markup = {added.get(token, -1) for template in templates for token in template.markup}
    ends = (model.eos_ids | model.turn_ends | stops) - markup
    return frozenset(token for token in ends if 0 <= token < model.graph.vocabulary)
