"""A schema's `pattern` as a Lark terminal.

llguidance has no lookaround, but its terminals have `&` and `~`, which can say the same. Where
JavaScript and Python read a class differently, only what both would accept is allowed.
"""

import re
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from chairlift.errors import brief
from chairlift.text.schema.errors import Refused, Unenforceable

MAX_PATTERN = 4096  # characters
_MAX_BRANCHES = 64
_MAX_NESTING = 32
_UNROLLED = 3  # optional rounds of a group that looks around

_ANYTHING = "(?s:.*)"
_CLASSES = {  # what every reading takes in, and what any does
    "d": ("0-9", r"\p{Nd}"),
    "w": ("0-9A-Za-z_", r"0-9A-Za-z_\x{80}-\x{10ffff}"),
    "s": (r"\t-\r\x20", r"\s\x1c-\x1f\x{feff}"),
    ".": (r"^\n\r\x{2028}\x{2029}", r"^\n"),
}
_CONTROLS = dict(zip("tnrfvab0", "\t\n\r\f\v\a\b\0", strict=True))
_ESCAPE = r"\\(?:[pP]\{[\w=]+\}|[pP]\w|[ux]\{[0-9a-fA-F]+\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_ITEM = rf"\[:\^?[a-z]+:\]|{_ESCAPE}|[^\]\\]"
_TOKEN = re.compile(
    rf"\[(?>\^?)(?:{_ITEM})*+\]|{_ESCAPE}|\(\?(?:<?[=!]|P?<\w+>|[a-z]*[:)])"
    r"|(?:[*+?]|\{\d+\}|\{\d*,\d*\})\??|.",
    re.DOTALL,
)
_RANGE = re.compile(rf"({_ITEM})(?:-({_ITEM}))?", re.DOTALL)
_QUANTIFIER = re.compile(r"[*+?]|\{(\d*)(,?)(\d*)\}")
_BOUNDARY = r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))"


class _Run(NamedTuple):
    regex: str
    optional: bool = False
    single: bool = False  # it is one character


class _Look(NamedTuple):
    kind: str  # ^, $, or what opens the group
    inside: tuple["_Branch", ...] = ()
    wide: bool = False


_Branch = tuple[_Run | _Look, ...]


class Pattern(NamedTuple):
    terminal: str  # matches the whole of a text in which the pattern is found
    regex: str | None  # the same as one expression, unless it looks around


@lru_cache(maxsize=1024)
def translate(pattern: str, negated: bool = False) -> Pattern:
    if len(pattern) > MAX_PATTERN:
        raise Refused(
            f"a pattern has {len(pattern):,} characters, and the limit is {MAX_PATTERN:,}"
        )
    try:
        branches = [_anchored(branch) for branch in _Parser(pattern).whole(wide=negated)]
        whole = [(*branch, _Run(_ANYTHING, True)) for branch in branches if branch is not None]
        if not whole:
            raise Unenforceable("nothing matches it")
        plain = [_plain(branch) for branch in whole]
        if None in plain or negated:
            terminal = " | ".join(_terminal(branch, at_start=True) for branch in whole)
            return Pattern(f"{'~' * negated}({terminal})", None)
    except Unenforceable as error:
        raise Unenforceable(f"the pattern {brief(pattern)}: {error}") from None
    regex = "|".join(map(str, plain))
    return Pattern(f"/(?:{regex})/", regex)


class _Parser:
    """Spreads groups that look around over branches, and leaves all others as one run."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        # One call of findall would hold the GIL for long over many unclosed brackets.
        self._tokens = [found[0] for found in _TOKEN.finditer(pattern)][::-1]
        self._flags = ""

    def whole(self, wide: bool) -> list[_Branch]:
        branches = self._branches(wide, 0)
        if self._tokens:
            raise self._malformed()
        return branches

    def _branches(self, wide: bool, depth: int) -> list[_Branch]:
        """`wide` is set under a negation, where allowing less would forbid too little."""
        if depth > _MAX_NESTING:
            raise Unenforceable(f"it has more than {_MAX_NESTING} levels of groups")
        sequences: list[list[list[_Branch]]] = [[]]
        while self._tokens and self._tokens[-1] != ")":
            if (token := self._tokens.pop()) == "|":
                sequences.append([])
            elif counts := _QUANTIFIER.match(token):
                if not sequences[-1]:
                    raise self._malformed()
                sequences[-1].append(_repeated(sequences[-1].pop(), counts, wide))
            else:
                sequences[-1].append(self._atom(token, wide, depth))
        return [branch for sequence in sequences for branch in _joined(sequence)]

    def _atom(self, token: str, wide: bool, depth: int) -> list[_Branch]:
        if token in ("^", r"\A", "$", r"\Z", r"\z"):
            return [(_Look("^" if token in ("^", r"\A") else "$", wide=wide),)]
        if token == r"\b":
            return _Parser(_BOUNDARY).whole(wide)
        if not token.startswith("("):
            letters = self._letters(token, wide)
            return [(_Run(f"(?i:{letters})" if "i" in self._flags else letters, single=True),)]
        flags = self._flags
        if stated := re.fullmatch(r"\(\?([a-z]*)([:)])", token):
            if set(stated[1]) - set("isu"):
                raise Unenforceable(f"it has the flags {stated[1]}")
            self._flags += stated[1]
            if stated[2] == ")":
                return [()]
        inside = self._branches(wide != token.endswith("!"), depth + 1)
        if not self._tokens:
            raise self._malformed()
        self._tokens.pop()
        self._flags = flags
        if token.endswith(("=", "!")):
            return [(_Look(token, tuple(inside), wide),)]
        runs = [part for branch in inside for part in branch if isinstance(part, _Run)]
        if len(runs) < sum(map(len, inside)):
            return inside
        regex = "|".join(str(_plain(branch)) for branch in inside)
        return [(_Run(f"(?:{regex})", any(map(_optional, inside))),)]

    def _letters(self, token: str, wide: bool) -> str:
        if token == "[^]" or (token == "." and "s" in self._flags):
            return "(?s:.)"
        if token == ".":
            return f"[{_CLASSES[token][wide]}]"
        if token in ("[", "[]", "\\"):
            raise self._malformed()
        if not token.startswith("["):
            return f"[{item}]" if (item := _item(token, wide)).startswith("[:") else item
        negated, items = token.startswith("[^"), []
        for ends in _RANGE.findall(token[1 + negated : -1]):
            low, high = (_item(end, wide != negated) if end else "" for end in ends)
            is_range = not any(end.startswith(("[", r"\p", r"\P")) for end in (low, high))
            items.append(low + ("-" if is_range else r"\-") + high if high else low)
        return f"[{'^' * negated}{''.join(items)}]"

    def _malformed(self) -> Refused:
        return Refused(f"the pattern {brief(self._pattern)} is not a regular expression")


def _item(token: str, wide: bool) -> str:
    """One character or a named class, in a form that holds inside brackets and outside."""
    if token.startswith(("[:", r"\p", r"\P")):
        return token
    if token.startswith("\\"):
        token = token[1:]
        if token in set("dwsDWS"):
            negated = token.isupper()
            return f"[{'^' * negated}{_CLASSES[token.lower()][wide != negated]}]"
        if token[1:]:
            return rf"\x{{{token[1:].strip('{}')}}}"
        if token.isalnum() and token not in _CONTROLS:
            raise Unenforceable(f"it has \\{token}")
        token = _CONTROLS.get(token, token)
    return token if token.isalnum() else rf"\x{{{ord(token):x}}}"


def _repeated(branches: list[_Branch], counts: re.Match[str], wide: bool) -> list[_Branch]:
    low, comma, high = {"*": ("", ",", ""), "+": ("1", ",", ""), "?": ("", ",", "1")}.get(
        counts[0], counts.groups()
    )
    least, high = int(low or 0), high if comma else low
    match branches:
        case [(_Run(regex, optional),)]:
            return [(_Run(f"(?:{regex}){{{least},{high}}}", optional or not least),)]
    most = min(int(high or 2**63), least + _UNROLLED)
    if most > _MAX_BRANCHES or (wide and str(most) != high):
        raise Unenforceable("it repeats a group that looks around")
    return [branch for n in range(least, most + 1) for branch in _joined([branches] * n)]


def _joined(sequence: list[list[_Branch]]) -> list[_Branch]:
    if prod(map(len, sequence)) > _MAX_BRANCHES or sum(len(s[0]) for s in sequence) > MAX_PATTERN:
        raise Unenforceable("it looks around in too many places")
    return [tuple(part for each in parts for part in each) for parts in product(*sequence)]


def _optional(branch: _Branch) -> bool:
    return all(part.optional for part in branch if isinstance(part, _Run))


def _anchored(branch: _Branch, lead: str = _ANYTHING) -> _Branch | None:
    """The branch from the start of the text on, or None if it needs text before that start."""
    starts = [i for i, part in enumerate(branch) if isinstance(part, _Look) and part.kind == "^"]
    if not starts:
        return (_Run(lead, True), *branch) if lead else branch
    before, after = branch[: starts[-1]], branch[starts[-1] + 1 :]
    looks = (part for part in before if isinstance(part, _Look) and part.kind != "^")
    return (*looks, *after) if _optional(before) else None


def _plain(branch: _Branch) -> str | None:
    regex = ""
    for index, part in enumerate(branch):
        if isinstance(part, _Run):
            regex += part.regex
        elif part == _Look("$") and all(isinstance(p, _Run) or p == part for p in branch[index:]):
            return regex if _optional(branch[index:]) else None
        else:
            return None
    return regex


def _terminal(branch: _Branch, at_start: bool) -> str:
    """A lookahead binds all that follows it, and a lookbehind the runs since the last of those."""
    if sum(isinstance(part, _Look) for part in branch) > _MAX_NESTING:
        raise Unenforceable("it looks around in too many places")
    done = ""
    for index, part in enumerate(branch):
        if isinstance(part, _Run):
            done += f" /{part.regex}/"
            continue
        if part.kind.startswith("(?<"):
            done = _behind(done or '""', part, at_start)
            continue
        at_start = at_start and not done
        rest = _terminal(branch[index + 1 :], at_start)
        if part.kind == "$":  # in Python it also matches before a last newline
            ahead = r"/\n?/" if part.wide else '""'
        elif part.kind == "^":
            raise Unenforceable("it has ^ in the middle")
        else:
            inside = [_anchored(b, "") for b in part.inside] if at_start else part.inside
            each = [(*b, _Run(_ANYTHING, True)) for b in inside if b is not None]
            ahead = " | ".join(_terminal(b, at_start) for b in each) or f"~/{_ANYTHING}/"
        return f"({done} ({'~' * part.kind.endswith('!')}({ahead}) & {rest}))"
    return f"({done})" if done else '""'


def _behind(done: str, look: _Look, at_start: bool) -> str:
    """`done` may not be all that came before, and then the character must lie within it."""
    match look.inside:
        case [[_Run(regex, single=True)]] if at_start or not look.wide:
            ending = f"{'~' * look.kind.endswith('!')}/{_ANYTHING}{regex}/"
            return f"(({done}) & {ending}{'' if at_start else ' & /(?s:.+)/'})"
    raise Unenforceable("it looks behind at more than one character, or under a negation")
