"""/v1/completions"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from chairlift.errors import RequestError, blaming
from chairlift.inputs.processor import InputProcessor
from chairlift.messages import GenerationRequest
from chairlift.protocol.choices import ChoicesWriter, Extras, token_text
from chairlift.protocol.route import Context, Route
from chairlift.protocol.sampling import sampling_params
from chairlift.protocol.schemas import CompletionBody, Object
from chairlift.protocol.writer import Prepared
from chairlift.request import Choice, SamplingParams
from chairlift.text.stream import Detokenizer
from chairlift.text.tokenizer import Tokenizer

PATH = "/v1/completions"

MAX_SEQUENCES = 1024  # prompts times n
MAX_ECHOED = 2**21  # tokens and logprobs of prompts, which the reply repeats for each choice
DEFAULT_MAX_TOKENS = 16

Entry = tuple[int, float | None, dict[int, float] | None]


def prepare(context: Context, given: Any) -> Prepared:
    target, body = context.parse(CompletionBody, given, "generate")
    many = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    prompts = body.prompt if many else [body.prompt]
    particular: Object = {"logprobs": body.logprobs}
    particular["prompt_logprobs"] = body.logprobs if body.echo else None
    if body.max_tokens is None:
        particular["max_tokens"] = max(DEFAULT_MAX_TOKENS, body.min_tokens or 0)
    params = sampling_params(target, body, **particular)
    if (choices := len(prompts) * params.n) > MAX_SEQUENCES:
        raise RequestError(f"prompts times n must be at most {MAX_SEQUENCES:,}", param="prompt")
    inputs, requests = target.inputs, []
    for index, prompt in enumerate(prompts):
        with blaming("prompt", index) if len(prompts) > 1 else nullcontext():
            requests.append(inputs.request(_ids(inputs, prompt, body, params), params))
    repeated = 0
    if body.echo or body.return_token_ids:
        repeated = params.n * sum(len(request.tokens) for request in requests)
    if repeated * (1 + (params.prompt_logprobs or 0)) > MAX_ECHOED:
        cause = "echo" if body.echo else "return_token_ids"
        raise RequestError(
            f"{cause} would repeat over {MAX_ECHOED:,} tokens and logprobs", param=cause
        )
    echoes = []
    if body.echo:
        for prompt, request in zip(prompts, requests, strict=True):
            as_given = isinstance(prompt, str) and params.truncate_prompt_tokens is None
            echoes.append(prompt if as_given else inputs.model.tokenizer.decode(request.tokens))
    extras = Extras.asked_by(body)
    writer = partial(CompletionWriter, extras=extras, echoes=echoes, repeated=repeated)
    return Prepared.of(context, target, requests, writer, stream=body.stream, choices=choices)


ROUTES = [Route(PATH, "completion", prepare, CompletionBody)]


class CompletionWriter(ChoicesWriter):
    prefix, reply_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        prepared: Prepared,
        context: Context,
        extras: Extras,
        echoes: Sequence[str],  # the text of each prompt, if the choices start with it
        repeated: int,  # tokens of the prompts that the reply has
    ) -> None:
        super().__init__(prepared, context, extras)
        self._echoes, self._repeated = echoes, repeated
        self._offsets: dict[int, _Offsets] = {}
        self._early: dict[GenerationRequest, list[tuple[int, Choice]]] = defaultdict(list)
        self._echoed: tuple[GenerationRequest, str, Object] | None = None

    def size(self, tokens: int) -> int:
        if len(self._offsets) < self.requests[0].choices:  # some prompts have yet to be sent
            tokens += self._repeated
        return super().size(tokens)

    def _chunks(self, request: GenerationRequest, index: int, delta: Choice) -> list[Object]:
        """The first choice scores the prompt, and the others cannot echo it before then."""
        self._early[request].append((index, delta))
        unscored = len(request.tokens) - 1 - len(self._scored.get(request, ()))
        if request.params.prompt_logprobs is not None and unscored:
            return []
        ready, self._early[request] = self._early[request], []
        return [
            self._delta_chunk(request, self._reply_choice(request, i, part), len(part.token_ids))
            for i, part in ready
        ]

    def _reply_choice(self, request: GenerationRequest, index: int, choice: Choice) -> Object:
        fields, echoed, before = self._vllm_fields(choice), "", Object()
        if index not in self._offsets:
            if self._echoes:
                echoed, before = self._prompt_part(request)
            if self._extras.token_ids:
                fields["prompt_token_ids"] = request.tokens
            self._offsets[index] = _Offsets(
                self._tokenizer, request.tokens, len(echoed), request.params.skip_special_tokens
            )
        logprobs = None
        if choice.logprobs is not None:
            entries = zip(choice.token_ids, choice.logprobs, choice.top_logprobs or (), strict=True)
            added = self._logprobs(list(entries), self._offsets[index].of(choice.token_ids))
            logprobs = {name: before.get(name, []) + column for name, column in added.items()}
        return {
            "index": index,
            "text": echoed + choice.text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            **fields,
        }

    def _prompt_part(self, request: GenerationRequest) -> tuple[str, Object]:
        """The text and logprobs that each of a request's choices starts with, made once for all."""
        if not self._echoed or self._echoed[0] is not request:
            text, logprobs = self._echoes[request.index], {}
            if request.params.prompt_logprobs is not None:
                picks = self._scored.get(request, ())
                scored = ((token, logprob, dict(top)) for token, logprob, top in picks)
                offsets = _Offsets(self._tokenizer, []).of(request.tokens, within=text)
                logprobs = self._logprobs([(request.tokens[0], None, None), *scored], offsets)
            self._echoed = request, text, logprobs
        return self._echoed[1:]

    def _logprobs(self, entries: list[Entry], offsets: list[int]) -> Object:
        return {
            "tokens": [token_text(self._tokenizer.piece(token)) for token, _, _ in entries],
            "token_logprobs": [logprob for _, logprob, _ in entries],
            "top_logprobs": [
                None if top is None else self._named([*top.items(), (token, logprob)])
                for token, logprob, top in entries
            ],
            "text_offset": offsets,
        }

    def _named(self, best_first: Iterable[tuple[int, float | None]]) -> Object:
        named: Object = {}
        for token, logprob in best_first:
            named.setdefault(token_text(self._tokenizer.piece(token)), logprob)
        return named


class _Offsets:
    """Where each token starts in a text."""

    def __init__(
        self, tokenizer: Tokenizer, before: list[int], length: int = 0, skip_special: bool = True
    ) -> None:
        self.length = length
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, before, skip_special)

    def of(self, tokens: list[int], within: str = "") -> list[int]:
        """A special token takes room only where `within` spells it out, as a prompt may."""
        offsets = []
        for token in tokens:
            offsets.append(self.length)
            self.length += len(self._detokenizer.push(token))
            if token in self._tokenizer.special_ids:
                name = self._tokenizer.decode([token])
                if within.startswith(name, self.length):
                    self.length += len(name)
        return offsets


def _ids(inputs: InputProcessor, prompt: Any, body: CompletionBody, params: SamplingParams) -> Any:
    if isinstance(prompt, str):
        return inputs.encode(prompt, body.add_special_tokens and bool(prompt), params)
    if not isinstance(prompt, list) or (prompt and isinstance(prompt[0], dict)):
        raise RequestError("prompt must be text, token ids, or a list of either", param="prompt")
    return prompt
