"""From a caller's prompt to a request for the engine. Every check of the prompt is made here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from chairlift.chat.gallery import Gallery
from chairlift.chat.messages import normalise
from chairlift.chat.reply_form import RAW, ReplyForm
from chairlift.chat.tools.calling import NO_CALLS, Calling
from chairlift.chat.variables import switch
from chairlift.errors import ContextError, RequestError, brief
from chairlift.inputs.description import ModelDescription
from chairlift.inputs.pooling import PoolingInputs
from chairlift.memo import client_cache
from chairlift.messages import EngineRequest, GenerationRequest
from chairlift.pictures.tile import Tile
from chairlift.request import Prompt, SamplingParams, altered, listed
from chairlift.scheduling.client import ANYONE, Client
from chairlift.text.reasoning import thinking_after, thinking_within

MAX_CHARACTERS_PER_TOKEN = 32
MAX_COUNTED = 2**18  # tokens of a text that is only tokenised, unless the context is longer
_CHARACTERS_PER_TOKEN = 4  # of real text

Variables = Mapping[str, Any]
_Encode = Callable[[str, bool], list[int]]


class _Read(NamedTuple):
    tokens: list[int]
    form: ReplyForm = RAW  # of what is to follow them
    tiles: tuple[Tile, ...] = ()


class InputProcessor:
    """Beside an engine it can `compile` grammars, and so refuses a bad one at once.

    A pickled copy leaves that to the engine, which ends such a request with the same error.
    """

    def __init__(
        self, model: ModelDescription, compile: Callable[[GenerationRequest], object] | None = None
    ) -> None:
        self.model = model
        self.pooling = PoolingInputs(model)
        self._compile = compile
        self._ends = lru_cache(4)(self._ends_of_turn)
        self._banned_runs = client_cache(32)(self._runs_of)

    def __reduce__(self) -> tuple[Any, ...]:
        return InputProcessor, (self.model,)

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        variables: Variables | None = None,
        calling: Calling = NO_CALLS,
        *,
        client: Client = ANYONE,
        index: int = 0,
        stream: bool = False,
        choices: int = 1,
    ) -> GenerationRequest:
        """Besides the template's own, `variables` may have `continue_final_message` and
        `add_special_tokens`. Its `tools` are shown to the model, and those of `calling` are read.
        """
        self.model.require("generate")
        params, variables = self._complete(params), variables or {}
        read = self._read(
            prompt, variables, calling, params.lora, partial(self.encode, params=params)
        )
        tokens, form = self._truncated(read, params)
        length = len(tokens)
        if not length:
            raise RequestError("the prompt is empty", param="prompt")
        shortest_answer = 0 if params.max_tokens == 0 else max(params.min_tokens, 1)
        if length + shortest_answer > self.model.max_model_len:
            owed = f" and min_tokens is {params.min_tokens}" if params.min_tokens else ""
            raise self._too_long(f"{length} tokens{owed}", length)
        wanted = self.model.max_model_len if params.max_tokens is None else params.max_tokens
        ends = self._ends(*form.turn_marks)
        unthinking = variables.get("enable_thinking") is False  # which not every template heeds
        request = GenerationRequest(
            model=self.model.name,
            tokens=tokens,
            tiles=read.tiles,
            params=params,
            client=client,
            index=index,
            stream=stream,
            choices=choices,
            limit=min(length + wanted, self.model.max_model_len),
            ends=ends,
            stop_ids=shared_union(
                frozenset() if params.ignore_eos else ends, params.stop_token_ids
            ),
            form=form,
            grammar=form.grammar(params, self.model.tokenizer.added),
            sets=form.sets(params),
            thinking_budget=0 if unthinking else params.thinking_token_budget,
            banned_runs=self._banned_runs(params.bad_words),
        )
        self.check(request)
        return request

    def check(self, request: EngineRequest) -> None:
        """Compiles its grammar, which can take seconds, mostly without the GIL."""
        if self._compile and isinstance(request, GenerationRequest):
            self._compile(request)

    def tokenize(
        self,
        prompt: Prompt,
        variables: Variables | None = None,
        calling: Calling = NO_CALLS,
        lora: str | None = None,
    ) -> list[int]:
        """The tokens that `request` would run, even where the context could not hold them."""
        return self._read(prompt, variables or {}, calling, lora, self.encode).tokens

    def detokenize(self, ids: Iterable[int]) -> str:
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
            raise RequestError(f"tokens must be a list of ids, not {brief(ids)}", param="tokens")
        return self.model.tokenizer.decode(self.model.checked_ids(ids, "tokens"))

    def shown(self, request: EngineRequest) -> str:
        """Its prompt for a person to read, with a few words in place of each tile."""
        decode, pieces, end = self.model.tokenizer.decode, list[str](), 0
        for tile in request.tiles if isinstance(request, GenerationRequest) else ():
            pieces += decode(request.tokens[end : tile.start]), f"[{tile.tokens} image tokens]"
            end = tile.end
        return "".join([*pieces, decode(request.tokens[end:])])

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
            return _Read(encode(prompt, special))
        if len(items) > self._most_characters:
            raise self._too_long(f"{len(items)} tokens", len(items))
        return _Read(self.model.checked_ids(items, "prompt"))

    def _read_conversation(
        self,
        conversation: list[Any],
        variables: Variables,
        calling: Calling,
        lora: str | None,
        encode: _Encode,
    ) -> _Read:
        template, size = self.model.template_for(lora), 0

        def quote(text: str, by_model: bool) -> str:
            nonlocal size  # counted on the way in, so that no huge prompt is rendered
            if (size := size + len(text)) > 2 * self._most_characters:  # old reasoning is dropped
                raise self._too_long(f"over {size} characters", size // _CHARACTERS_PER_TOKEN)
            return self.model.quote(text, by_model)

        gallery = Gallery(self.model.viewer)
        messages = normalise(conversation, gallery)
        if calling.tools:
            messages, variables = template.with_readable_tools(messages, variables)
        text = template.render_normalised(messages, variables, quote)
        special = switch(variables, "add_special_tokens")
        tokens, tiles = self._with_tiles(gallery.expand(text), special, encode)
        dialect, markers = template.dialect(variables), template.markers(variables)
        reasons = template.reasons(variables, self.model.tokenizer.added)
        if continued := switch(variables, "continue_final_message"):
            thinking = thinking_within(messages[-1]["content"], markers)
        else:
            thinking = thinking_after(text, markers, reasons)
        marks = template.turn_marks(variables)
        form = ReplyForm(dialect, markers, reasons, thinking, continued, calling, marks)
        return _Read(tokens, form, tiles)

    def _with_tiles(
        self, pieces: list[str | Tile], special: bool, encode: _Encode
    ) -> tuple[list[int], tuple[Tile, ...]]:
        tokens, tiles = list[int](), []
        for index, piece in enumerate(pieces):
            if isinstance(piece, Tile):
                tiles.append(replace(piece, start=len(tokens)))
                tokens += [self.model.viewer.token] * piece.tokens
            else:
                tokens += encode(piece, special and not index)
        return tokens, tuple(tiles)

    def _ends_of_turn(self, between: str, within: str) -> frozenset[int]:
        """With the special tokens that a template writes between two turns, and not within one."""
        tokenizer = self.model.tokenizer
        outer, inner = (tokenizer.encode(t, add_special_tokens=False) for t in (between, within))
        ids = tokenizer.special_ids.intersection(outer).difference(inner)
        return self.model.eos_ids.union(token for token in ids if token < self.model.vocabulary)

    def _runs_of(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        """The tokens of bad words, with a space before them and without, and the model's own."""
        texts = {space + word.lstrip() for word in words for space in ("", " ")}
        runs = (self.model.tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return *self.model.banned_runs, *map(tuple, runs)

    def _truncated(self, read: _Read, params: SamplingParams) -> tuple[list[int], ReplyForm]:
        (tokens, form, tiles), keep = read, params.truncate_prompt_tokens
        if keep == -1:
            answer = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
            if (keep := self.model.max_model_len - answer) < 1:
                raise RequestError(
                    f"truncate_prompt_tokens of -1 would keep nothing: {answer} tokens of output "
                    f"fill the context of {self.model.max_model_len}",
                    param="truncate_prompt_tokens",
                )
        if keep is None or keep >= len(tokens):
            return tokens, form
        if tiles:
            raise RequestError(
                f"a prompt with pictures cannot be truncated, and this has {len(tokens)} tokens",
                param="truncate_prompt_tokens",
            )
        if params.truncation_side == "right":  # what the template wrote last is gone
            return tokens[:keep], ReplyForm(form.dialect, calling=form.calling, continued=True)
        if keep > 1 and tokens[:1] == self._bos:  # without which some models are much worse
            return tokens[:1] + tokens[1 - keep :], form
        return tokens[-keep:], form

    @cached_property
    def _bos(self) -> list[int]:
        """The token that the tokenizer puts before every text, if it does."""
        with_it, without = (
            self.model.tokenizer.encode("a", add_special_tokens=a) for a in (True, False)
        )
        return with_it[:1] if with_it[:1] != without[:1] else []

    @property
    def _most_characters(self) -> int:
        return max(MAX_CHARACTERS_PER_TOKEN * self.model.max_model_len, 2**18)

    def encode(
        self, text: str, add_special_tokens: bool, params: SamplingParams | None = None
    ) -> list[int]:
        """With `params` the text is a prompt to run. Without, it may exceed the context."""
        if len(text) > self._most_characters:
            raise self._too_long(f"{len(text)} characters", len(text) // _CHARACTERS_PER_TOKEN)
        tokenizer = self.model.tokenizer
        limit = self.model.max_model_len if params else max(self.model.max_model_len, MAX_COUNTED)
        if params and params.truncate_prompt_tokens is not None:
            text = tokenizer.clipped(text, limit, from_end=params.truncation_side != "right")
        elif size := tokenizer.overflow(text, limit):
            estimate = max(limit * len(text) // size, limit + 1)
            raise self._too_long(f"about {estimate} tokens", estimate)
        tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return self.model.checked_ids(tokens, "prompt")

    def _complete(self, params: SamplingParams | None) -> SamplingParams:
        if params is None:
            params = SamplingParams()
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {brief(params)}")
        if params.lora and params.lora not in self.model.adapters:
            known = (
                f"these are: {', '.join(self.model.adapters)}" if self.model.adapters else "none is"
            )
            raise RequestError(
                f"the adapter {brief(params.lora)} is not loaded; {known}", param="lora"
            )
        self.model.checked_ids(params.logit_bias, "logit_bias")
        self.model.checked_ids(params.stop_token_ids, "stop_token_ids")
        defaults = self.model.sampling_defaults
        unset = {name: value for name, value in defaults.items() if getattr(params, name) is None}
        if biases := {**self.model.logit_bias, **defaults.get("logit_bias", {})}:
            unset["logit_bias"] = {**biases, **params.logit_bias}
        if self.model.stop and not params.ignore_eos:
            unset["stop"] = (*params.stop, *self.model.stop)
        temperature = unset.get("temperature") or params.temperature or 0.0
        # So low a temperature is no different from greedy, and its inverse may overflow.
        if 0 < temperature < 1e-5 or unset.get("top_p", params.top_p) == 0:
            unset["temperature"] = 0.0
        return altered(params, **unset)

    def _too_long(self, size: str, tokens: int) -> ContextError:
        limit = self.model.max_model_len
        cause = "" if limit == self.model.context else " (set by max_model_len or the KV pool)"
        return ContextError(
            f"the prompt is too long: it has {size}, and the context holds {limit} tokens of "
            f"prompt and output together{cause}",
            tokens,
        )


@lru_cache(maxsize=32)
def shared_union(ids: frozenset[int], more: Iterable[int]) -> frozenset[int]:
    """One set for all of a body's prompts, also once they are pickled."""
    return ids.union(more)
