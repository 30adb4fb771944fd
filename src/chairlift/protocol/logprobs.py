"""Which of a choice's tokens spell its answer."""

import codecs
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from chairlift.messages import GenerationRequest
from chairlift.request import Choice
from chairlift.text.stream import Detokenizer
from chairlift.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd".encode()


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

    def cut(self, kept: str) -> list[Scored]:
        """What spells the part of its text that is kept."""
        spelled, wanted = b"".join(token.piece for token in self.tokens), kept.encode()
        if wanted == spelled:
            return self.tokens
        if (start := spelled.find(wanted)) < 0:  # a break that stands for a header
            return [self.tokens[-1]._replace(piece=wanted)]
        end, shares = start + len(wanted), []
        for token in self.tokens:
            if piece := token.piece[max(start, 0) : max(end, 0)]:
                shares.append(token._replace(piece=piece))
            start, end = start - len(token.piece), end - len(token.piece)
        return shares


class _Run:
    """Tokens that wait for the end of a character."""

    def __init__(self) -> None:
        self.tokens: list[Scored] = []
        self.text = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoded = bytearray()
        self._marks: list[tuple[int, bytes]] = []  # what was decoded and held after each token

    @property
    def whole(self) -> bool:
        return not self._utf8.getstate()[0]

    def add(self, token: Scored, text: str) -> None:
        self.tokens.append(token)
        self.text += text
        self._decoded += self._utf8.decode(token.piece).encode()
        self._marks.append((len(self._decoded), self._utf8.getstate()[0]))

    def mended(self) -> list[Scored]:
        """Bytes that make no character become U+FFFD, in the token that has the first of them."""
        decoded = bytes(self._decoded) + self._utf8.decode(b"", final=True).encode()
        ends = [
            at + len(held if decoded.startswith(held, at) else _REPLACEMENT)
            for at, held in self._marks[:-1]
        ]
        spans = pairwise([0, *ends, len(decoded)])
        return [
            token._replace(piece=decoded[start:end])
            for token, (start, end) in zip(self.tokens, spans, strict=True)
        ]


class AnswerScores:
    """Leaves out reasoning, markers, calls, the end token and whatever a stop string has cut off.

    It splits the tokens' text as the engine did, so it has to know no model's markers. The break
    between two messages of one answer goes to the header that it stands for.
    """

    def __init__(self, tokenizer: Tokenizer, request: GenerationRequest) -> None:
        params = request.params
        self._tokenizer, self._splitter = tokenizer, request.form.splitter(params)
        self._detokenizer = Detokenizer(tokenizer, request.tokens, params.skip_special_tokens)
        self._speaks_stops = params.include_stop_str_in_output
        self._run = _Run()
        self._written: deque[_Written] = deque()  # placed in the text of all the tokens
        self._share = ""  # of the answer, which the first of those has so far
        self._answer: deque[_Written] = deque()  # placed in the answer, with its calls
        self._content: deque[range] = deque()  # of that answer
        self._written_end = self._answer_end = self._told = 0

    def push(self, delta: Choice, content: list[range] | None) -> list[Scored]:
        """`content` is what more of the answer has turned out to be no call, or None for all."""
        scores = zip(delta.token_ids, delta.logprobs or (), delta.top_logprobs or (), strict=True)
        spoken = list(scores)
        stopped = delta.finish_reason == "stop" and not isinstance(delta.stop_reason, str)
        if stopped and not self._speaks_stops:
            del spoken[-1:]
        for token, logprob, top in spoken:
            text = self._detokenizer.push(token)
            if text or token not in self._tokenizer.special_ids:
                self._run.add(Scored(token, self._tokenizer.piece(token), logprob, top), text)
            if self._run.whole:
                self._write()
        if last := delta.finish_reason is not None:
            self._run.text += self._detokenizer.flush()
            self._write()
            by_caller = isinstance(delta.stop_reason, int)  # one of its stop_token_ids
            self._splitter.flush(delta.finish_reason == "stop" and not by_caller)
            self._share_out()
            if self._share:
                self._settle()
        before, self._told = self._told, self._told + len(delta.text)
        self._content += [range(before, self._told)] if content is None else content
        return self._release(last)

    def _write(self) -> None:
        run, self._run = self._run, _Run()
        if text := run.text:
            self._written.append(_Written(self._written_end, text, run.mended()))
            self._written_end += len(text)
            self._splitter.push(text)
            self._share_out()

    def _share_out(self) -> None:
        """Gives each new character of the answer to the tokens in whose place it stands."""
        for at, text in self._splitter.answered:
            while text:
                end = self._written[0].start + len(self._written[0].text)
                part = text[: max(end - at, 0)]
                self._share, at, text = self._share + part, at + len(part), text[len(part) :]
                if at >= end:
                    self._settle()

    def _settle(self) -> None:
        written, share, self._share = self._written.popleft(), self._share, ""
        if share:
            self._answer.append(_Written(self._answer_end, share, written.cut(share)))
            self._answer_end += len(share)

    def _release(self, last: bool) -> list[Scored]:
        released, spans = [], self._content
        while self._answer and spans:
            start, text, _ = written = self._answer[0]
            if (end := start + len(text)) > spans[-1].stop and not last:
                break  # its rest may yet turn out to be a call or a stop string
            self._answer.popleft()
            kept = ""
            while spans and spans[0].start < end:
                kept += text[max(spans[0].start - start, 0) : max(spans[0].stop - start, 0)]
                if spans[0].stop > end:
                    break
                spans.popleft()
            released += written.cut(kept)
        return released
