"""/v1/completions"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from chairlift.errors import RequestError, blaming
from chairlift.inputs.processor import InputProcessor
from chairlift.messages import GenerationRequest
from chairlift.protocol.choices import ChoicesExchange, token_text
from chairlift.protocol.sampling import sampling_params
from chairlift.protocol.schemas import CompletionBody, Object
from chairlift.protocol.target import Target
from chairlift.request import Choice, SamplingParams
from chairlift.text.stream import Detokenizer
from chairlift.text.tokenizer import Tokenizer

MAX_SEQUENCES = 1024  # prompts times n
MAX_ECHOED = 2**21  # tokens and logprobs of prompts, which the reply repeats for each choice
DEFAULT_MAX_TOKENS = 16

Entry = tuple[int, float | None, dict[int, float] | None]


class CompletionExchange(ChoicesExchange):
    prefix, reply_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, target: Target, body: CompletionBody) -> None:
        many = (
            isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        )
        self._prompts = body.prompt if many else [body.prompt]
        self._echo = body.echo
        own: Object = {"logprobs": body.logprobs}
        own["prompt_logprobs"] = body.logprobs if body.echo else None
        if body.max_tokens is None:
            own["max_tokens"] = max(DEFAULT_MAX_TOKENS, body.min_tokens or 0)
        params = sampling_params(target, body, None, len(self._prompts), **own)
        if len(self._prompts) * params.n > MAX_SEQUENCES:
            raise RequestError(f"prompts times n must be at most {MAX_SEQUENCES:,}", param="prompt")
        jobs = []
        for index, prompt in enumerate(self._prompts):
            with blaming("prompt", index) if len(self._prompts) > 1 else nullcontext():
                jobs.append(
                    target.inputs.request(_ids(target.inputs, prompt, body, params), params)
                )
        repeats = params.n * (body.echo or body.return_token_ids)
        self._repeated = repeats * sum(len(job.tokens) for job in jobs)
        if self._repeated * (1 + (params.prompt_logprobs or 0)) > MAX_ECHOED:
            cause = "echo" if body.echo else "return_token_ids"
            raise RequestError(
                f"{cause} would repeat over {MAX_ECHOED:,} tokens and logprobs", param=cause
            )
        super().__init__(target, body, jobs)
        self._offsets: dict[int, _Offsets] = {}
        self._early: dict[GenerationRequest, list[tuple[int, Choice]]] = defaultdict(list)
        self._echoed: tuple[GenerationRequest, str, Object] | None = None

    def size(self, tokens: int) -> int:
        return super().size(tokens + self._repeated * (len(self._offsets) < self.sequences))

    def _chunks(self, job: GenerationRequest, index: int, delta: Choice) -> list[Object]:
        """The first choice scores the prompt, and the others cannot echo it before then."""
        self._early[job].append((index, delta))
        unscored = len(job.tokens) - 1 - len(self.scored.get(job, ()))
        if job.params.prompt_logprobs is not None and unscored:
            return []
        ready, self._early[job] = self._early[job], []
        return [
            self._delta_chunk(job, self._reply_choice(job, index, delta), len(delta.token_ids))
            for index, delta in ready
        ]

    def _reply_choice(self, job: GenerationRequest, index: int, choice: Choice) -> Object:
        fields, echoed, before = self._vllm_fields(choice), "", Object()
        if index not in self._offsets:
            if self._echo:
                echoed, before = self._prompt_part(job)
            if self._wants_ids:
                fields["prompt_token_ids"] = job.tokens
            self._offsets[index] = _Offsets(
                self._tokenizer, job.tokens, len(echoed), job.params.skip_special_tokens
            )
        logprobs = None
        if choice.logprobs is not None:
            entries = zip(choice.token_ids, choice.logprobs, choice.top_logprobs or (), strict=True)
            own = self._logprobs(list(entries), self._offsets[index].of(choice.token_ids))
            logprobs = {name: before.get(name, []) + column for name, column in own.items()}
        return {
            "index": index,
            "text": echoed + choice.text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            **fields,
        }

    def _prompt_part(self, job: GenerationRequest) -> tuple[str, Object]:
        """The text and logprobs that each of a job's choices starts with, made once for all."""
        if not self._echoed or self._echoed[0] is not job:
            given, logprobs = self._prompts[job.index], {}
            as_given = isinstance(given, str) and job.params.truncate_prompt_tokens is None
            text = given if as_given else self._tokenizer.decode(job.tokens)
            if job.params.prompt_logprobs is not None:
                picks = self.scored.get(job, ())
                scored = ((token, logprob, dict(top)) for token, logprob, top in picks)
                offsets = _Offsets(self._tokenizer, []).of(job.tokens, within=text)
                logprobs = self._logprobs([(job.tokens[0], None, None), *scored], offsets)
            self._echoed = job, text, logprobs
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
                self.length += len(name) * within.startswith(name, self.length)
        return offsets


def _ids(inputs: InputProcessor, prompt: Any, body: CompletionBody, params: SamplingParams) -> Any:
    if isinstance(prompt, str):
        return inputs.encode(prompt, body.add_special_tokens and bool(prompt), params)
    if not isinstance(prompt, list) or (prompt and isinstance(prompt[0], dict)):
        raise RequestError("prompt must be text, token ids, or a list of either", param="prompt")
    return prompt
