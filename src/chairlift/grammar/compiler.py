"""From a grammar's text to llguidance's matcher."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from chairlift.errors import RequestError
from chairlift.grammar.guide import Grammar
from chairlift.grammar.json_schema import lexer
from chairlift.grammar.json_schema.rules import check_size
from chairlift.grammar.json_schema.scalars import literal
from chairlift.memo import client_cache
from chairlift.text.tokenizer import Tokenizer, check_unicode
from chairlift.text.vocabulary import faithful

# What one mask may cost. Whatever is accepted must fit, since failing then would cut an answer off.
LIMITS: dict[str, Any] = {
    "max_items_in_row": 20_000,
    "step_max_items": 2_000_000,
    "step_lexer_fuel": 20_000_000,
}
_STACK = 1024  # bytes for each character of a grammar
_starting = threading.Lock()  # the size of new stacks is the whole process's


class Compiler:
    """llguidance compiles without the GIL, so on a caller's thread it stalls no stream."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        eos_ids: frozenset[int],
        markup: Collection[str],
    ) -> None:
        """`markup` has the tags that a grammar may name by their ids."""
        self._definition, self._markup = tokenizer.definition, markup
        self._size, self._eos_ids = max(vocabulary, tokenizer.size), sorted(eos_ids)
        self._special = [text for text, i in tokenizer.added.items() if i in tokenizer.special_ids]
        self._vocabulary: Any = None
        self._building = threading.Lock()
        self.compile = client_cache(maxsize=32)(self._compile)

    def prepare(self) -> None:
        """Indexes the vocabulary. That does hold the GIL, for 10 microseconds a token."""
        from llguidance import LLTokenizer

        with self._building:
            if self._vocabulary is not None:
                return
            try:
                if not self._eos_ids:
                    raise ValueError("it has no end-of-sequence token")
                definition = faithful(self._definition, self._markup)
                self._vocabulary = LLTokenizer(definition, self._size, self._eos_ids)
            except ValueError as error:
                raise RequestError(f"this model's output cannot be constrained: {error}") from None

    def _compile(self, lark: str) -> Grammar:
        check_size(len(lark))
        check_unicode(lark)
        self.prepare()
        for text in self._special:
            if text in lark or literal(text)[1:-1] in lark:
                raise RequestError(
                    f"the constraint spells the special token {text}, which gives no text"
                )
        stack = 2**23 + _STACK * len(lark)
        grammar = Grammar(lambda: _on_a_stack_of(stack, lambda: self._matcher(lark)))
        if problem := grammar.start.get_error() or " ".join(grammar.start.get_grammar_warnings()):
            raise RequestError(f"the constraint is not supported: {lexer.reason_in(problem)}")
        return grammar

    def _matcher(self, lark: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False, **LIMITS)
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        return matcher


def _on_a_stack_of(size: int, work: Callable[[], Any]) -> Any:
    """llguidance follows a chain of rules by recursion, and an overflow would end the process."""
    with ThreadPoolExecutor(1) as thread:
        with _starting:
            usual = threading.stack_size(size - size % 2**16)
            try:
                done = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return done.result()
