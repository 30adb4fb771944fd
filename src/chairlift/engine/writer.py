"""Turns a generation's tokens into its answer: reasoning, text, calls and logprobs."""

from collections.abc import Sequence

from chairlift.messages import EngineOutput, GenerationRequest
from chairlift.request import Choice, Delta, Result
from chairlift.scheduling.batch import SampledToken
from chairlift.text.reasoning import Thinking
from chairlift.text.stream import Detokenizer, Scanner
from chairlift.text.tokenizer import Tokenizer


class ChoiceText:
    """One choice's tokens as reasoning and answer, up to the first stop string in the answer."""

    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer) -> None:
        params = request.params
        self.reasoning_tokens = 0
        self._detokenizer = Detokenizer(tokenizer, request.tokens, params.skip_special_tokens)
        self._splitter = request.form.splitter(params)
        self._stops = Scanner(params.stop)
        self._unspoken = frozenset() if params.include_stop_str_in_output else request.stop_ids
        self._owed = params.min_tokens  # once it is negative, stop strings count

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def push(self, token: int) -> tuple[str, str]:
        """The reasoning and the answer that are known now, and were not before."""
        self._owed -= 1
        if token in self._unspoken:
            return "", ""
        text, splitter = self._detokenizer.push(token), self._splitter
        if splitter.done:
            return "", self._stops.push(text, self._owed < 0)
        was_thinking = splitter.thinking is Thinking.YES
        reasoning, answer = splitter.push(text)
        self.reasoning_tokens += was_thinking or splitter.thinking is Thinking.YES
        return reasoning, self._scanned(answer)

    def flush(self, turn_ended: bool) -> tuple[str, str]:
        """All that was held back, after the last token."""
        reasoning, answer = self._splitter.push(self._detokenizer.flush())
        held_reasoning, held_answer = self._splitter.flush(turn_ended)
        answer = self._scanned(answer) + self._scanned(held_answer) + self._stops.flush()
        return reasoning + held_reasoning, answer

    def _scanned(self, answer: str) -> str:
        return "" if self._stops.found else self._stops.push(answer, self._owed < 0)


class ChoiceWriter:
    """Gives a delta for each step, and keeps their sum."""

    def __init__(self, request: GenerationRequest, choice: int, tokenizer: Tokenizer) -> None:
        self.whole = Choice()
        self._choice, self._params = choice, request.params
        self._text = ChoiceText(request, tokenizer)
        self._reader = request.form.reader(request.params, request.sets)
        if self._params.logprobs is not None:
            self.whole.logprobs, self.whole.top_logprobs = [], []
        if self._reader:
            self.whole._spans = []

    def write(self, picks: Sequence[SampledToken], finish_reason: str | None) -> Delta:
        delta, text = Delta(choice=self._choice), self._text
        for token, _, _ in picks:
            delta.token_ids.append(token)
            reasoning, answer = text.push(token)
            delta.reasoning += reasoning
            delta.text += answer
            if text.stop_string:
                break
        delta.reasoning_tokens = text.reasoning_tokens - self.whole.reasoning_tokens
        if finish_reason:
            self._finish(delta, finish_reason)
        if self._reader:
            delta.text, delta.tool_calls = self._reader.push(delta.text, bool(finish_reason))
            delta._spans = self._reader.spans
        if self._params.logprobs is not None:
            kept = picks[: len(delta.token_ids)]
            delta.logprobs = [logprob for _, logprob, _ in kept]
            delta.top_logprobs = [dict(top) for _, _, top in kept]
        self._keep(delta)
        return delta

    def _finish(self, delta: Delta, reason: str) -> None:
        asked_for = reason == "stop" and delta.token_ids[-1] in self._params.stop_token_ids
        if not self._text.stop_string:
            reasoning, answer = self._text.flush(turn_ended=reason == "stop" and not asked_for)
            delta.reasoning += reasoning
            delta.text += answer
        delta.finish_reason = reason
        if found := self._text.stop_string:
            delta.finish_reason, delta.stop_reason = "stop", found
            if self._params.include_stop_str_in_output:
                delta.text += found
        elif asked_for:
            delta.stop_reason = delta.token_ids[-1]

    def _keep(self, delta: Delta) -> None:
        whole = self.whole
        whole.text += delta.text
        whole.reasoning += delta.reasoning
        whole.reasoning_tokens += delta.reasoning_tokens
        whole.token_ids += delta.token_ids
        whole.tool_calls += delta.tool_calls
        whole.finish_reason, whole.stop_reason = delta.finish_reason, delta.stop_reason
        if whole._spans is not None:
            whole._spans += delta._spans or ()
        if whole.logprobs is not None and whole.top_logprobs is not None:
            whole.logprobs += delta.logprobs or ()
            whole.top_logprobs += delta.top_logprobs or ()


class RequestWriter:
    """Writes all the choices of a request, and the logprobs of its prompt."""

    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer) -> None:
        self.request = request
        self.scored: list[SampledToken] = []
        self._prompt_tops: list[dict[int, float] | None] = [None]
        self._choices = [ChoiceWriter(request, i, tokenizer) for i in range(request.params.n)]

    def write(
        self,
        choice: int,
        scored: list[SampledToken],
        sampled: list[SampledToken],
        finish_reason: str | None,
    ) -> EngineOutput | None:
        """Takes what a step gave one choice. Gives what a stream should get, if anything."""
        request = self.request
        if scored:
            self.scored += scored
            self._prompt_tops += [dict(top) for _, _, top in scored]  # a chunk at a time
        if not (sampled or finish_reason):
            return None
        delta = self._choices[choice].write(sampled, finish_reason)
        if not request.stream:
            return None
        whole_prompt = len(self.scored) == len(request.tokens) - 1
        return EngineOutput(request, delta, self.scored if whole_prompt else ())

    def result(self, unfinished: str = "abort") -> Result:
        """A choice that has not finished gets that as its reason."""
        request, choices = self.request, [writer.whole for writer in self._choices]
        for choice in choices:
            choice.finish_reason = choice.finish_reason or unfinished
        result = Result(index=request.index, prompt_token_ids=request.tokens, choices=choices)
        if request.params.prompt_logprobs is not None:
            result.prompt_logprobs = [None, *(logprob for _, logprob, _ in self.scored)]
            result.prompt_top_logprobs = self._prompt_tops
        return result
