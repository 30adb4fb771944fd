"""Asks llguidance about one terminal, byte by byte, before any model depends on it."""

import random
import re
from functools import cache
from typing import Any

from chairlift.grammar.json_schema.errors import Unenforceable
from chairlift.memo import client_cache

_SLICE = 4096  # bytes in one call, which holds the GIL while the engine validates an answer
_TRIAL_STEPS = 300
_TRIAL_FUEL = 150_000  # for one byte's mask; a real one may cost a hundred times as much
_SEARCH_FUEL = 2_000_000  # finding a text that meets several conditions costs more, but only once


def reason_in(problem: str) -> str:
    """llguidance's error without its quotations of the grammar, which the user never saw."""
    if problem.startswith("NoExtension"):
        return "no text matches it"
    if re.search("too many|fuel|too (complex|big|large|expensive|deep)", problem, re.I):
        return "it is too complex: a text can match in too many ways, or must be too long"
    lines = [line for line in problem.partition("<state>")[0].splitlines() if " | " not in line]
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return " ".join(" ".join(causes or lines).split())[:300]


def matches(terminal: str, text: str) -> bool:
    """In linear time, which Python's own expressions do not promise."""
    if (start := _start(terminal)) is None:
        return False
    matcher, whole = start.deep_copy(), text.encode()
    for first in range(0, len(whole), _SLICE):
        tokens = list(whole[first : first + _SLICE])
        if matcher.validate_tokens(tokens) < len(tokens) or not matcher.consume_tokens(tokens):
            return False
    return bool(matcher.is_accepting())


def has_text(terminal: str) -> bool:
    return _start(terminal) is not None


@client_cache(maxsize=1024)
def try_out(terminal: str, looks_around: bool = False) -> None:
    """Some expressions compile, and outgrow the lexer only once a text is under way."""
    rng, fuel = random.Random(0), _SEARCH_FUEL if looks_around else _TRIAL_FUEL
    for loyalty in (1.0, 0.8):  # repeating one letter keeps the most readings open
        matcher, last = _matcher(terminal, fuel), ord("a")
        for _ in range(_TRIAL_STEPS):
            allowed = int.from_bytes(matcher.compute_bitmask()[:32], "little")
            if matcher.is_error():
                raise Unenforceable(reason_in(matcher.get_error()))
            if not allowed or len(matcher.compute_ff_bytes()) > _TRIAL_STEPS:  # all is forced
                break
            if not allowed >> last & 1 or rng.random() > loyalty:
                first = rng.randrange(min(allowed.bit_length(), 128))
                last = first + (allowed >> first & -(allowed >> first)).bit_length() - 1
            matcher.consume_token(last)


@client_cache(maxsize=256)
def _start(terminal: str) -> Any:
    """None where no text matches."""
    matcher = _matcher(terminal, _SEARCH_FUEL)
    matcher.compute_bitmask()
    if (problem := matcher.get_error()).startswith("NoExtension"):
        return None
    if problem:
        raise Unenforceable(reason_in(problem))
    return matcher


def _matcher(terminal: str, fuel: int) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(step_lexer_fuel=fuel, verbose_errors=False)
    return LLMatcher(_bytes(), f"start: TEXT\nTEXT: {terminal}", log_level=0, limits=limits)


@cache
def _bytes() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
