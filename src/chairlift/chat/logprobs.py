"""Which of a choice's tokens spell its answer."""

from collections import deque
from typing import NamedTuple

from chairlift.engine.job import Job
from chairlift.request import Choice
from chairlift.text.stream import Detokenizer
from chairlift.text.tokenizer import Tokenizer


class Scored(NamedTuple):
    token: int
    piece: bytes  # its part of the answer
    logprob: float
    top: dict[int, float]


class _Written(NamedTuple):
    """Tokens that end on a whole character, and where their text starts."""

    start: int
    text: str
    tokens: list[Scored]


class AnswerScores:
    """Leaves out reasoning, markers, the end token and whatever a stop string has cut off.

    It finds the answer in the text of all the tokens, so it has to know no model's markers.
    """

    def __init__(self, tokenizer: Tokenizer, job: Job) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, job.prompt, job.params.skip_special_tokens)
        self._partial: list[Scored] = []
        self._written: deque[_Written] = deque()
        self._text = ""
        self._start = self._end = 0  # of the stretch of answer in `_text`
        self._unbroken = True  # by reasoning, since that stretch

    def push(self, delta: Choice, stop: str | None = None) -> list[Scored]:
        scores = zip(delta.token_ids, delta.logprobs or (), delta.top_logprobs or (), strict=True)
        for token, logprob, top in scores:
            text = self._detokenizer.push(token)
            if text or token not in self._tokenizer.special_ids:
                self._partial.append(Scored(token, self._tokenizer.piece(token), logprob, top))
            self._write(text)
        if delta.finish_reason:
            self._write(self._detokenizer.flush())
        self._unbroken &= not (delta.reasoning or delta.reasoning_tokens)
        if delta.text:
            self._locate(delta.text, stop or "")
        return self._release(last=delta.finish_reason is not None)

    def _write(self, text: str) -> None:
        if text:
            self._written.append(_Written(len(self._text), text, self._partial))
            self._text += text
            self._partial = []

    def _locate(self, answer: str, stop: str) -> None:
        if not (self._unbroken and self._text.startswith(answer, self._end)):
            found = (self._text.rfind(text, self._end) for text in (answer + stop, answer))
            tail = max(len(self._text) - len(answer), self._end)
            self._start = self._end = next((at for at in found if at >= 0), tail)
        self._end += len(answer)
        self._unbroken = True

    def _release(self, last: bool) -> list[Scored]:
        released = []
        while self._written and self._written[0].start < self._end:
            start, text, tokens = self._written[0]
            if start + len(text) > self._end and not last:
                break  # its rest may yet turn out to be a stop string
            self._written.popleft()
            kept = text[max(self._start - start, 0) : self._end - start]
            if kept == text and len(tokens) > 1:
                released += tokens
            elif kept:
                released.append(tokens[-1]._replace(piece=kept.encode()))
        return released
