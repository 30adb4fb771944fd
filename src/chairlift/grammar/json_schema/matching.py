"""Whether a pattern is found in a text, for any pattern and within a bounded time."""

import re
from typing import Any

import regex

from chairlift.errors import brief
from chairlift.grammar.json_schema import lexer
from chairlift.grammar.json_schema.errors import Refused, Unenforceable
from chairlift.grammar.json_schema.pattern import (
    BOUNDARIES,
    QUANTIFIER,
    REFERENCE,
    letter,
    malformed,
    tokens_of,
    translate,
)
from chairlift.memo import client_cache

MAX_SECONDS = 0.1  # of backtracking, for one text
_MAX_UNROLLED = 2**14  # the regex package copies what is repeated, as often as it must occur
_SYNTAX = {token: token for token in (*"^|)", r"\A", r"\Z")} | {r"\z": r"\Z"}


def found(pattern: str, text: str) -> bool:
    """Raises Refused where that cannot be told in time."""
    try:
        if searcher := _searcher(pattern):
            return bool(searcher.search(text, timeout=MAX_SECONDS, concurrent=True))
    except TimeoutError:
        pass
    try:  # the lexer never backtracks, but it cannot follow every pattern
        if (translated := translate(pattern)).exact:
            lexer.try_out(translated.terminal, translated.regex is None)
            return lexer.matches(translated.terminal, text)
    except Unenforceable:
        pass
    raise Refused(f"the pattern {brief(pattern)} takes too long to match")


def check_searchable(pattern: str) -> None:
    """For a pattern that the lexer cannot follow."""
    if not _searcher(pattern):
        raise Refused(f"the pattern {brief(pattern)} is too complex: it repeats too much")


@client_cache(maxsize=128)
def _searcher(pattern: str) -> Any:
    """None if it would be too large."""
    tokens = tokens_of(pattern)
    if _unrolled(tokens) > _MAX_UNROLLED:
        return None
    flags = "".join(re.findall(r"\(\?([a-z]+)[:)]", pattern))
    try:
        source = pattern if "x" in flags else "".join(_spelled(token, flags) for token in tokens)
        source = re.sub(r"\\x\{(\w+)\}", lambda code: rf"\U{code[1]:0>8}", source)
        return regex.compile(f"(?V1-f){source}", regex.V1, cache_pattern=False)
    except (regex.error, Unenforceable, ValueError, OverflowError, RecursionError):
        raise malformed(pattern) from None


def _spelled(token: str, flags: str) -> str:
    """With the classes that the grammar has, so that the two agree on every text."""
    if named := REFERENCE.fullmatch(token):
        return rf"\g<{''.join(named.groups(''))}>"
    if token in BOUNDARIES:  # to the regex package, a combining mark is part of a word
        return BOUNDARIES[token].replace(r"\w", letter(r"\w", wide=True))
    if token == "$":
        return token if "m" in flags else r"\Z"
    if token.startswith("(") or QUANTIFIER.match(token) or (token == "." and "s" in flags):
        return token
    return _SYNTAX.get(token) or letter(token)


def _unrolled(tokens: list[str]) -> int:
    sizes, last = [0], 0  # of each open group, and of what a count would repeat
    for token in tokens:
        if counts := QUANTIFIER.match(token):
            more = last * int(counts[1] or 0)
            sizes[-1], last = sizes[-1] + more, last + more
        elif token.startswith("(") and not token.endswith(")"):
            sizes.append(0)
        else:
            last = sizes.pop() if token == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)
