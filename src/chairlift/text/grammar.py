"""Constraints as llguidance grammars, and their compilation."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from chairlift.errors import RequestError
from chairlift.memo import client_cache
from chairlift.request import SamplingParams
from chairlift.text.guide import Grammar
from chairlift.text.schema import lexer
from chairlift.text.schema.errors import Refused, Unenforceable
from chairlift.text.schema.rules import Rules, check_size
from chairlift.text.schema.scalars import literal
from chairlift.text.schema.shaping import shape_of
from chairlift.text.schema.writer import Writer
from chairlift.text.tokenizer import Tokenizer, check_unicode
from chairlift.text.tools.dialects import MARKUP
from chairlift.text.vocabulary import faithful

# What one mask may cost. Whatever is accepted must fit, since failing then would cut an answer off.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 20_000,
    "step_max_items": 2_000_000,
    "step_lexer_fuel": 20_000_000,
}
_STACK = 1024  # bytes for each character of a grammar
_starting = threading.Lock()  # the size of new stacks is the whole process's


def answer_rule(params: SamplingParams) -> str | None:
    """The right-hand side of a Lark rule."""
    if params.json_schema is not None:
        try:
            schema = json.dumps(params.json_schema, allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"the schema is not JSON: {error}", param="json_schema") from None
        return _json_rule(schema)
    if params.choice is not None:
        check_size(sum(map(len, params.choice)) + len(params.choice))
        return _nested("CHOICE", [f"CHOICE: {' | '.join(map(literal, params.choice))}"])
    if params.regex is not None:
        return _regex_rule(params.regex)
    return None


@client_cache(maxsize=8)
def _json_rule(schema: str) -> str:
    check_unicode(schema)
    rules = Rules({})
    try:
        return _nested(Writer(rules).value(shape_of(json.loads(schema), rules.budget)), rules.lines)
    except Refused as error:
        raise RequestError(f"the schema is not supported: {error}", param="json_schema") from None


def _regex_rule(regex: str) -> str:
    from llguidance import regex_to_lark

    check_size(len(regex))
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise RequestError("the regex ends in a lone backslash", param="regex")
    terminal = f"/{regex_to_lark(regex, '')}/"
    try:
        lexer.try_out(terminal)
    except Unenforceable as error:
        raise RequestError(f"the regex is not supported: {error}", param="regex") from None
    return terminal


def _nested(start: str, lines: list[str]) -> str:
    return "\n".join(["%lark {", f"start: {start}", *lines, "}"])


class Compiler:
    """llguidance compiles without the GIL, so on a caller's thread it stalls no stream."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: frozenset[int]) -> None:
        self._definition = tokenizer.definition
        self._arguments = max(vocabulary, tokenizer.size), sorted(eos_ids)
        self._special = [text for text, i in tokenizer.added.items() if i in tokenizer.special_ids]
        self._vocabulary: Any = None
        self._building = threading.Lock()
        self.compile = client_cache(maxsize=32)(self._compile)

    def prepare(self) -> None:
        """Indexes the vocabulary. That does hold the GIL, for 10 microseconds a token."""
        from llguidance import LLTokenizer

        size, eos_ids = self._arguments
        with self._building:
            if self._vocabulary is not None:
                return
            try:
                if not eos_ids:
                    raise ValueError("it has no end-of-sequence token")
                self._vocabulary = LLTokenizer(faithful(self._definition, MARKUP), size, eos_ids)
            except ValueError as error:
                raise RequestError(f"this model's output cannot be constrained: {error}") from None

    def _compile(self, lark: str) -> Grammar:
        check_size(len(lark))
        check_unicode(lark)
        self.prepare()
        for text in (t for t in self._special if t in lark or literal(t)[1:-1] in lark):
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

        limits = LLParserLimits(verbose_errors=False, **_LIMITS)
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
