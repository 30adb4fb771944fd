"""/v1/completions"""

from collections.abc import Iterable
from typing import Any

from chairlift.engine.intake import Intake
from chairlift.engine.job import Job
from chairlift.errors import RequestError
from chairlift.protocol.exchange import Exchange
from chairlift.protocol.sampling import sampling_params
from chairlift.protocol.schemas import CompletionBody, Object
from chairlift.request import Choice
from chairlift.text.stream import Detokenizer
from chairlift.text.tokenizer import Tokenizer

MAX_SEQUENCES = 1024  # prompts times n
MAX_ECHOED = 2**21  # logprobs of prompts, which the reply repeats for each choice
DEFAULT_MAX_TOKENS = 16

Entry = tuple[int, float | None, dict[int, float] | None]


class CompletionExchange(Exchange):
    prefix, reply_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, intake: Intake, body: CompletionBody, name: str) -> None:
        many = (
            isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        )
        self._prompts = body.prompt if many else [body.prompt]
        self._echo = body.echo
        own: Object = {"logprobs": body.logprobs}
        if body.max_tokens is None:
            own["max_tokens"] = DEFAULT_MAX_TOKENS
        params = sampling_params(
            body, intake.adapters, prompt_logprobs=body.logprobs if body.echo else None, **own
        )
        if len(self._prompts) * params.n > MAX_SEQUENCES:
            raise RequestError(f"prompts times n must be at most {MAX_SEQUENCES:,}", param="prompt")
        jobs = [intake.job(_ids(intake, prompt, body), params) for prompt in self._prompts]
        each = 0 if params.prompt_logprobs is None else params.n * (1 + params.prompt_logprobs)
        if each * sum(len(job.prompt) for job in jobs) > MAX_ECHOED:
            raise RequestError(f"echo would give over {MAX_ECHOED:,} logprobs", param="echo")
        super().__init__(intake, body, name, jobs)
        self._offsets: dict[int, _Offsets] = {}
        self._early: dict[Job, list[tuple[int, Choice]]] = {job: [] for job in jobs}

    def _chunk_choices(self, job: Job, index: int, delta: Choice) -> list[Object]:
        """The first choice scores the prompt, and the others cannot echo it before then."""
        self._early[job].append((index, delta))
        if job.params.prompt_logprobs is not None and len(job.scored) < len(job.prompt) - 1:
            return []
        ready, self._early[job] = self._early[job], []
        return [self._reply_choice(job, index, delta) for index, delta in ready]

    def _reply_choice(self, job: Job, index: int, choice: Choice) -> Object:
        text, logprobs = choice.text, None
        entries: list[Entry] = list(
            zip(choice.token_ids, choice.logprobs or (), choice.top_logprobs or (), strict=False)
        )
        offsets = []
        if index not in self._offsets:
            self._offsets[index] = _Offsets(self._tokenizer, job.prompt)
            if self._echo:
                given = self._prompts[job.index]
                echoed = given if isinstance(given, str) else self._tokenizer.decode(given)
                text, self._offsets[index].length = echoed + text, len(echoed)
            if self._echo and choice.logprobs is not None:
                scored = ((token, logprob, dict(top)) for token, logprob, top in job.scored)
                entries = [(job.prompt[0], None, None), *scored, *entries]
                offsets = _Offsets(self._tokenizer, []).of(job.prompt, within=echoed)
        if choice.logprobs is not None:
            offsets += self._offsets[index].of(choice.token_ids)
            logprobs = self._logprobs(entries) | {"text_offset": offsets}
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
        }

    def _logprobs(self, entries: list[Entry]) -> Object:
        return {
            "tokens": [self._token_text(token) for token, _, _ in entries],
            "token_logprobs": [logprob for _, logprob, _ in entries],
            "top_logprobs": [
                None if top is None else self._named([*top.items(), (token, logprob)])
                for token, logprob, top in entries
            ],
        }

    def _named(self, best_first: Iterable[tuple[int, float | None]]) -> Object:
        named: Object = {}
        for token, logprob in best_first:
            named.setdefault(self._token_text(token), logprob)
        return named


class _Offsets:
    """Where each token starts in a text."""

    def __init__(self, tokenizer: Tokenizer, before: list[int]) -> None:
        self.length = 0
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, before)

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


def _ids(intake: Intake, prompt: Any, body: CompletionBody) -> Any:
    if isinstance(prompt, str):
        return intake.encode(prompt, body.add_special_tokens and bool(prompt))
    if not isinstance(prompt, list) or (prompt and isinstance(prompt[0], dict)):
        raise RequestError("prompt must be text, token ids, or a list of either", param="prompt")
    return prompt
