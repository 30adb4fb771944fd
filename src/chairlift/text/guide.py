"""Steers one sequence: reasoning is free up to its cap, and the answer follows the grammar."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet

from chairlift.text.reasoning import THINK, Markers, Thinking
from chairlift.text.tokenizer import Tokenizer

_FREE = b""
# Finding a forced run holds the GIL, and takes as long as a mask: the run is tokenised whole.
_QUICK, _LONGEST_RUN = 0.002, 1024  # seconds for the mask, and tokens


class _State(NamedTuple):
    thinking: Thinking
    script: tuple[int, ...] = ()  # tokens that must come next
    tail: bytes = b""  # the end of the reasoning so far
    thought: int = 0  # tokens of reasoning
    fed: int = 0  # tokens given to the matcher
    barred: bool = False  # reasoning was cut off, and the next token may not open more


class Grammar:
    """Copies of `start` share its lexer, which keeps every state that any of them has reached."""

    def __init__(self, make_matcher: Callable[[], Any]) -> None:
        self._make_matcher = make_matcher
        self._guides: WeakSet[GrammarGuide] = WeakSet()
        self.start = make_matcher()  # to be copied and never advanced
        self.lock = threading.Lock()  # or a copy would wait for the lexer with the GIL held

    def copy_for(self, guide: "GrammarGuide") -> Any:
        self._guides.add(guide)
        return self.start.deep_copy()

    def renew(self) -> None:
        """A full lexer fails every copy from then on, and is too large to be kept by any."""
        while self._guides:
            self._guides.pop().restart()
        self.start = self._make_matcher()


class GrammarGuide:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        eos_ids: frozenset[int],
        grammar: Grammar | None,
        thinking: Thinking,
        budget: int | None,
        prompt_length: int,
        markers: Markers = THINK,
    ) -> None:
        self.failure = ""
        self._tokenizer = tokenizer
        self._mask_bytes = -(-vocabulary // 8)
        self._eos_ids = eos_ids
        self.grammar = grammar
        self._lock = grammar.lock if grammar else threading.Lock()
        self._forcing = self._quick = True
        self._budget = budget
        self._prompt_length = prompt_length
        self._markers = markers
        opening = markers.opening.removeprefix(markers.header)
        header, self._open, self._close, self._gap = (
            tuple(tokenizer.encode(text, add_special_tokens=False))
            if thinking != Thinking.NO
            else ()
            for text in (markers.header, opening, markers.closing, markers.gap)
        )
        self._beginning = self._capped(
            _State(thinking, header if grammar and thinking is Thinking.MAYBE else ())
        )
        self.restart()

    def forced(self, tokens: list[int]) -> list[int]:
        """The engine's thread asks, and a guess is worth neither a wait nor a replay."""
        if not self._lock.acquire(blocking=False):
            return []
        try:
            return [] if self.grammar and not self._matcher else self._forced(tokens)
        finally:
            self._lock.release()

    def masks(self, tokens: list[int], draft: list[int]) -> list[bytes]:
        with self._lock:
            masks = self._masks(tokens, draft)
            if self.grammar and self._matcher.is_error():  # other texts may have filled the lexer
                self.grammar.renew()
                self.failure = ""
                masks = self._masks(tokens, [])  # or a guess could fail the request
            return masks

    def restart(self) -> None:
        """Its next mask reads the answer again from the first token."""
        self._matcher: Any = None  # copied once it runs, since many may be waiting
        self._state, self._seen = self._beginning, self._prompt_length

    def _forced(self, tokens: list[int]) -> list[int]:
        state = self._catch_up(tokens)
        if state.script or state.thinking is not Thinking.NO or not self._matcher:
            return list(state.script)
        forced = self._matcher.compute_ff_tokens() if self._forcing and self._quick else []
        self._forcing &= len(forced) <= _LONGEST_RUN
        return forced

    def _masks(self, tokens: list[int], draft: list[int]) -> list[bytes]:
        state = self._catch_up(tokens)
        masks = [self._mask(state)]
        for token in draft:
            if token in self._eos_ids or not _allows(masks[-1], token):
                break  # the rows after it are never used
            state = self._after(state, token)
            masks.append(self._mask(state))
        if state.fed > self._state.fed:
            self._matcher.rollback(state.fed - self._state.fed)
        return masks + [_FREE] * (1 + len(draft) - len(masks))

    def _catch_up(self, tokens: list[int]) -> _State:
        if self.grammar and not self._matcher:
            self._matcher = self.grammar.copy_for(self)
        for token in tokens[self._seen :]:
            self._state = self._after(self._state, token)
        self._seen = len(tokens)
        return self._state

    def _after(self, state: _State, token: int) -> _State:
        if state.script:
            return self._capped(state._replace(script=state.script[1:]))
        if state.thinking is Thinking.YES:
            closing = self._markers.closing.encode()
            tail = state.tail[-len(closing) :] + self._tokenizer.piece(token)
            if closing in tail and self._markers.header and not self._matcher:
                return _State(Thinking.MAYBE, thought=state.thought)  # more reasoning may follow
            if closing in tail:
                return _State(Thinking.NO, self._gap if self._matcher else ())
            begun = b"".join(map(self._tokenizer.piece, self._close[:-1]))
            if self._matcher and begun and tail.endswith(begun):  # no answer may ride on the ">"
                return _State(Thinking.NO, self._close[-1:] + self._gap)
            return self._capped(state._replace(tail=tail, thought=state.thought + 1))
        if state.thinking is Thinking.MAYBE and not self._matcher:
            tail = (state.tail + self._tokenizer.piece(token)).lstrip()
            thinking, _ = self._markers.begin(tail.decode(errors="replace"))
            tail = tail if thinking is Thinking.MAYBE else b""
            return self._capped(_State(thinking, tail=tail, thought=state.thought))
        if state.thinking is Thinking.MAYBE and self._opens(token):
            return self._capped(_State(Thinking.YES, self._open[1:]))
        if self._matcher:
            self._matcher.consume_token(token)
        return _State(Thinking.NO, fed=state.fed + bool(self._matcher))

    def _opens(self, token: int) -> bool:
        return token == self._open[0] and not self._matcher.validate_tokens([token])

    def _capped(self, state: _State) -> _State:
        spent = self._budget is not None and state.thought >= self._budget
        if spent and state.thinking is Thinking.YES and not state.script:
            return _State(Thinking.NO, self._close + self._gap, barred=bool(self._markers.header))
        return state

    def _mask(self, state: _State) -> bytes:
        if state.script:
            return self._with(bytes(self._mask_bytes), state.script[:1], allowed=True)
        if not self._matcher and state.barred:
            return self._with(b"\xff" * self._mask_bytes, self._open[:1], allowed=False)
        if not self._matcher:
            return _FREE
        if state.thinking is Thinking.YES:
            return self._with(b"\xff" * self._mask_bytes, self._eos_ids, allowed=False)
        began = time.thread_time()
        mask = self._matcher.compute_bitmask()
        self._quick = time.thread_time() - began < _QUICK
        if self._matcher.is_error():
            problem = self._matcher.get_error().partition("<state>")[0]
            self.failure = f"the constraint cannot be followed: {' '.join(problem.split())[:200]}"
            return bytes(self._mask_bytes)
        return self._with(mask, self._open[:1], True) if state.thinking is Thinking.MAYBE else mask

    @staticmethod
    def _with(mask: bytes, tokens: Any, allowed: bool) -> bytes:
        changed = bytearray(mask)
        for token in tokens:
            changed[token // 8] = changed[token // 8] & ~(1 << token % 8) | allowed << token % 8
        return bytes(changed)


def _allows(mask: bytes, token: int) -> bool:
    return not mask or bool(mask[token // 8] >> token % 8 & 1)
