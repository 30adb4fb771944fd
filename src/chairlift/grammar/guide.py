"""Steers one sequence: reasoning is free up to its cap, and the answer follows the grammar.

With no grammar, it still keeps the markers of reasoning from the start of an answer.
"""

import threading
import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

from chairlift.text.reasoning import THINK, Markers, Thinking
from chairlift.text.tokenizer import Tokenizer

_FREE = b""  # the mask that allows every token
_PARSER_ERROR = "Parser Error"  # llguidance's words for a failure that leaves the lexer sound
# Finding a forced run holds the GIL, and takes as long as a mask: the run is tokenised whole.
_QUICK, _LONGEST_RUN = 0.002, 1024  # seconds for the mask, and tokens


class _State(NamedTuple):
    thinking: Thinking
    script: tuple[int, ...] = ()  # tokens that must come next
    tail: bytes = b""  # the end of the reasoning so far
    thought: int = 0  # tokens of reasoning
    fed: int = 0  # tokens given to the matcher
    blank: bool = True  # the answer has no more than white space so far
    cut: bool = False  # the reasoning was cut off, so the model may not know that it is over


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
    """`budget` caps the reasoning, in tokens. `ends` has the tokens that end a turn."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        ends: frozenset[int],
        grammar: Grammar | None,
        thinking: Thinking,
        budget: int | None,
        prompt_length: int,
        markers: Markers = THINK,
    ) -> None:
        self.failure = ""
        self._tokenizer = tokenizer
        self._mask_bytes = -(-vocabulary // 8)
        self._ends = ends
        self.grammar = grammar
        self._lock = grammar.lock if grammar else threading.Lock()
        self._runs_are_short = self._mask_was_quick = True
        self._budget = budget
        self._prompt_length = prompt_length
        self._markers = markers
        opening = markers.opening.removeprefix(markers.header)
        header, self._open, self._margin, self._close, self._gap = (
            tuple(tokenizer.encode(text, add_special_tokens=False))
            if thinking != Thinking.NO
            else ()
            for text in (markers.header, opening, markers.margin, markers.closing, markers.gap)
        )
        tags = () if markers.header else (markers.opening, markers.closing)
        self._tags = frozenset(
            i for tag in tags if (i := tokenizer.added.get(tag, vocabulary)) < vocabulary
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
            needs_replay = self.grammar and not self._matcher
            return [] if needs_replay else self._forced(tokens)
        finally:
            self._lock.release()

    def masks(self, tokens: list[int], draft: list[int]) -> list[bytes]:
        with self._lock:
            masks = self._masks(tokens, draft)
            if self.grammar and self._matcher.is_error():
                if _PARSER_ERROR in self._matcher.get_error():
                    self.restart()
                else:  # other texts may have filled the lexer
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
        if not (self._runs_are_short and self._mask_was_quick):
            return []
        forced = self._matcher.compute_ff_tokens()
        self._runs_are_short = len(forced) <= _LONGEST_RUN
        return forced

    def _masks(self, tokens: list[int], draft: list[int]) -> list[bytes]:
        state = self._catch_up(tokens)
        masks = [self._mask(state)]
        for token in draft:
            if token in self._ends or not _allows(masks[-1], token):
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
            return self._after_thought(state, token)
        if state.thinking is Thinking.MAYBE and not self._matcher:
            tail = (state.tail + self._tokenizer.piece(token)).lstrip()
            thinking, _ = self._markers.begin(tail.decode(errors="replace"))
            tail = tail if thinking is Thinking.MAYBE else b""
            return self._capped(_State(thinking, tail=tail, thought=state.thought, blank=False))
        if state.thinking is Thinking.MAYBE and self._opens(token):
            return self._capped(_State(Thinking.YES, self._open[1:]))
        if self._matcher:
            self._matcher.consume_token(token)
            return _State(Thinking.NO, fed=state.fed + 1)
        if state.blank and self._tokenizer.piece(token).strip():
            return state._replace(blank=False)
        return state

    def _after_thought(self, state: _State, token: int) -> _State:
        closing = self._markers.closing.encode()
        tail = state.tail[-len(closing) :] + self._tokenizer.piece(token)
        if self._matcher:
            begun = b"".join(map(self._tokenizer.piece, self._close[:-1]))
            if closing in tail:
                return _State(Thinking.NO, self._gap)
            if begun and tail.endswith(begun):  # no answer may ride on the ">"
                return _State(Thinking.NO, self._close[-1:] + self._gap)
        elif closing in tail:
            if self._markers.header:
                return _State(Thinking.MAYBE, thought=state.thought)  # more reasoning may follow
            blank = not tail.partition(closing)[2].strip()
            return _State(Thinking.NO, blank=blank)
        return self._capped(state._replace(tail=tail, thought=state.thought + 1))

    def _opens(self, token: int) -> bool:
        return token == self._open[0] and not self._matcher.validate_tokens([token])

    def _capped(self, state: _State) -> _State:
        """A closing tag in mid-line is one that the model has never seen, and it reasons on."""
        spent = self._budget is not None and state.thought >= self._budget
        if not spent or state.thinking is not Thinking.YES or state.script:
            return state
        margin = () if state.tail.endswith(b"\n") else self._margin
        script = margin + self._close + self._gap
        return _State(Thinking.NO, script, thought=state.thought, cut=True)

    def _barred(self, state: _State) -> frozenset[int]:
        """What may not come next, where no grammar says."""
        if state.thinking is Thinking.YES:  # kept from ending, a model may ramble on and on
            return self._ends if self._matcher else frozenset()
        if state.thinking is Thinking.MAYBE:
            return self._tags.intersection(self._close)
        if self._markers.header:  # of which the script has left the channel's name to the model
            return frozenset(self._open[:1] if state.cut and state.blank else ())
        if state.cut and state.thought:
            return self._tags | self._ends if state.blank else self._tags
        return self._tags if state.blank else frozenset()  # later, it may well speak of the tags

    def _mask(self, state: _State) -> bytes:
        if state.script:
            return _with(bytes(self._mask_bytes), state.script[:1], allowed=True)
        if not self._matcher or state.thinking is Thinking.YES:
            return _all_but(self._barred(state), self._mask_bytes)
        began = time.thread_time()
        mask = self._matcher.compute_bitmask()
        self._mask_was_quick = time.thread_time() - began < _QUICK
        if self._matcher.is_error():
            problem = self._matcher.get_error().partition("<state>")[0]
            self.failure = f"the constraint cannot be followed: {' '.join(problem.split())[:200]}"
            return bytes(self._mask_bytes)
        if state.thinking is Thinking.MAYBE:
            return _with(mask, self._open[:1], allowed=True)
        return mask


@lru_cache(maxsize=32)
def _all_but(tokens: frozenset[int], size: int) -> bytes:
    return _with(b"\xff" * size, tokens, allowed=False) if tokens else _FREE


def _with(mask: bytes, tokens: Iterable[int], allowed: bool) -> bytes:
    changed = bytearray(mask)
    for token in tokens:
        if allowed:
            changed[token // 8] |= 1 << token % 8
        else:
            changed[token // 8] &= ~(1 << token % 8)
    return bytes(changed)


def _allows(mask: bytes, token: int) -> bool:
    return not mask or bool(mask[token // 8] >> token % 8 & 1)
