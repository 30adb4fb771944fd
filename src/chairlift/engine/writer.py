"""Turns one sequence's tokens into its choice: reasoning, text, calls and logprobs."""

from chairlift.request import Choice, Delta
from chairlift.scheduling.batch import Pick
from chairlift.scheduling.sequence import Sequence
from chairlift.text.answer import AnswerReader
from chairlift.text.reasoning import ReasoningSplitter, Thinking
from chairlift.text.stream import Detokenizer, Scanner
from chairlift.text.tokenizer import Tokenizer


class Writer:
    def __init__(
        self,
        choice: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        splitter: ReasoningSplitter,
        reader: AnswerReader | None,
    ) -> None:
        self.whole = Choice()
        self.longest_gap = 0.0
        self._params = params = sequence.params
        if params.logprobs is not None:
            self.whole.logprobs, self.whole.top_logprobs = [], []
        self._choice = choice
        self._sequence = sequence
        self._detokenizer = Detokenizer(tokenizer, sequence.tokens, params.skip_special_tokens)
        self._splitter = splitter
        self._reader = reader
        self.whole._spans = [] if reader else None
        self._stops = Scanner(params.stop)
        self._unspoken = frozenset() if params.include_stop_str_in_output else sequence.stop_ids
        self._owed = params.min_tokens  # once it is negative, stop strings count
        self._written_at: float | None = None

    def write(self, picks: list[Pick], now: float) -> Delta:
        delta = Delta(choice=self._choice)
        for token, _, _ in picks:
            delta.token_ids.append(token)
            self._owed -= 1
            if token not in self._unspoken:
                self._push(delta, self._detokenizer.push(token))
            if self._stops.found:
                break
        if self._sequence.finish_reason and not self._stops.found:
            self._add(delta, *self._splitter.push(self._detokenizer.flush()))
            stopped = self._sequence.finish_reason == "stop"
            ended = stopped and delta.token_ids[-1] not in self._params.stop_token_ids
            self._add(delta, *self._splitter.flush(ended))
            delta.text += self._stops.flush()
        if self._stops.found or self._sequence.finish_reason:
            self._end(delta)
        if self._reader:
            delta.text, delta.tool_calls = self._reader.push(delta.text, bool(delta.finish_reason))
            delta._spans = self._reader.spans
        if self.whole.logprobs is not None:
            kept = picks[: len(delta.token_ids)]
            delta.logprobs = [logprob for _, logprob, _ in kept]
            delta.top_logprobs = [dict(top) for _, _, top in kept]
        if picks:
            self.longest_gap = max(self.longest_gap, now - (self._written_at or now))
            self._written_at = now
        self._keep(delta)
        return delta

    def close(self) -> Choice:
        self.whole.finish_reason = (
            self.whole.finish_reason or self._sequence.finish_reason or "error"
        )
        return self.whole

    def _end(self, delta: Delta) -> None:
        delta.finish_reason = self._sequence.finish_reason
        if found := self._stops.found:
            delta.finish_reason, delta.stop_reason = "stop", found
            delta.text += found * self._params.include_stop_str_in_output
        elif delta.finish_reason == "stop" and delta.token_ids[-1] in self._params.stop_token_ids:
            delta.stop_reason = delta.token_ids[-1]
        self.whole.finish_reason, self.whole.stop_reason = delta.finish_reason, delta.stop_reason

    def _push(self, delta: Delta, text: str) -> None:
        splitter = self._splitter
        if splitter.done:
            delta.text += self._stops.push(text, self._owed < 0)
            return
        was_thinking = splitter.thinking is Thinking.YES
        self._add(delta, *splitter.push(text))
        delta.reasoning_tokens += was_thinking or splitter.thinking is Thinking.YES

    def _add(self, delta: Delta, reasoning: str, answer: str) -> None:
        delta.reasoning += reasoning
        if not self._stops.found:
            delta.text += self._stops.push(answer, self._owed < 0)

    def _keep(self, delta: Delta) -> None:
        whole = self.whole
        whole.text += delta.text
        whole.reasoning += delta.reasoning
        whole.reasoning_tokens += delta.reasoning_tokens
        whole.token_ids += delta.token_ids
        whole.tool_calls += delta.tool_calls
        if whole._spans is not None:
            whole._spans += delta._spans or ()
        if whole.logprobs is not None and whole.top_logprobs is not None:
            whole.logprobs += delta.logprobs or ()
            whole.top_logprobs += delta.top_logprobs or ()
