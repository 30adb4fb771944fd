"""A schema's `pattern` as a Lark terminal.

llguidance has no lookaround, but its terminals have `&` and `~`, which can say the same. What they
cannot say, such as a backreference, is loosened, and left to the validation of the answer.

`\\w` takes in the letters of every script, as in Python and pydantic. Another script's digit, or a
rare space, on which Python and JavaScript disagree, matches neither a class nor its opposite.
"""

import re
from collections.abc import Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from chairlift.errors import brief
from chairlift.grammar.json_schema.errors import Refused, Unenforceable
from chairlift.memo import client_cache

MAX_PATTERN = 4096  # characters
_MAX_BRANCHES = 64
_MAX_NESTING = 32
_MAX_COPIED = 2000  # characters of a group that stand in for a reference to it
_UNROLLED = 3  # optional rounds of a group that looks around

ANY_LETTER = "(?s:.)"  # `escapes` finds the letters of a terminal by this kind of group
_ANYTHING = f"{ANY_LETTER}*"
_CLASSES = {  # what is surely in a class, and what may be
    "d": ("0-9", r"\p{Nd}"),
    "w": (r"\p{L}0-9_", r"\p{L}\p{N}\p{Cn}_"),
    "s": (r"\t-\r\p{Z}", r"\s\x1c-\x1f\x{feff}"),
    ".": (r"^\n\r\x{2028}\x{2029}", r"^\n"),
}
_CONTROLS = dict(zip("tnrfvab0", "\t\n\r\f\v\a\b\0", strict=True))
_CODE = r"[ux]\{[0-9a-fA-F]+\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]"
_ESCAPE = rf"\\(?:[pP]\{{[\w=]+\}}|[pP]\w|{_CODE}|.)"
_ITEM = rf"\[:\^?[a-z]+:\]|{_ESCAPE}|[^\]\\]"
REFERENCE = re.compile(r"\\([1-9][0-9]?)|\\k<(\w+)>|\(\?P=(\w+)\)")
_TOKEN = re.compile(
    rf"\[(?>\^?)(?:{_ITEM})*+\]|{REFERENCE.pattern}|{_ESCAPE}"
    r"|\(\?(?:<?[=!]|>|P?<\w+>|[a-z]*[:)])|(?:[*+?]|\{\d+\}|\{\d*,\d*\})[?+]?|.",
    re.DOTALL,
)
_RANGE = re.compile(rf"({_ITEM})(?:-({_ITEM}))?", re.DOTALL)
QUANTIFIER = re.compile(r"[*+?]|\{(\d*)(,?)(\d*)\}")
BOUNDARIES = {
    r"\b": r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))",
    r"\B": r"(?:(?<=\w)(?=\w)|(?<!\w)(?!\w))",
}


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
    terminal: str  # matches the whole of every text in which the pattern is found
    regex: str | None  # the same as one expression, unless it looks around
    exact: bool = True  # and it matches no other text


_UNENFORCED = Pattern(f"/{_ANYTHING}/", _ANYTHING, exact=False)


@client_cache(maxsize=1024)
def translate(pattern: str, negated: bool = False, rough: bool = False) -> Pattern:
    """A `rough` one has no lookaround and no counts, which are what exhausts a lexer."""
    try:
        found = _translated(_Parser(pattern, rough), negated)
    except Unenforceable:
        return _UNENFORCED if rough else translate(pattern, negated, rough=True)
    return found if found.exact or not negated else _UNENFORCED


def _translated(parser: "_Parser", negated: bool) -> Pattern:
    branches = [_anchored(branch) for branch in parser.whole(wide=negated)]
    whole = [(*branch, _Run(_ANYTHING, True)) for branch in branches if branch is not None]
    plain, exact = [_plain(branch) for branch in whole], not parser.loosened
    if None in plain or negated or not whole:
        terminal = " | ".join(_terminal(branch, at_start=True) for branch in whole)
        terminal = f"({terminal or f'~/{_ANYTHING}/'})"
        return Pattern(f"~{terminal}" if negated else terminal, None, exact)
    regex = "|".join(map(str, plain))
    return Pattern(f"/(?:{regex})/", regex, exact)


def tokens_of(pattern: str) -> list[str]:
    if len(pattern) > MAX_PATTERN:
        raise Refused(
            f"a pattern has {len(pattern):,} characters, and the limit is {MAX_PATTERN:,}"
        )
    # One call of findall would hold the GIL for long over many unclosed brackets.
    return [found[0] for found in _TOKEN.finditer(pattern)]


def malformed(pattern: str) -> Refused:
    return Refused(f"the pattern {brief(pattern)} is not a regular expression")


class _Parser:
    """Spreads groups that look around over branches, and leaves all others as one run."""

    def __init__(self, pattern: str, rough: bool = False) -> None:
        self.loosened = 0  # places at which more is allowed than the pattern says
        self._pattern = pattern
        self._rough = rough
        self._tokens = tokens_of(pattern)[::-1]
        self._flags = ""
        self._opened = 0
        self._groups: dict[str, _Run] = {}  # by number, and by name

    def whole(self, wide: bool) -> list[_Branch]:
        branches = self._branches(wide, 0)
        if self._tokens:
            raise malformed(self._pattern)
        return branches

    def _branches(self, wide: bool, depth: int) -> list[_Branch]:
        """`wide` is set under a negation, where a class stands for all that may be in it."""
        if depth > _MAX_NESTING:
            raise Refused(f"a pattern has more than {_MAX_NESTING} levels of groups")
        sequences: list[list[list[_Branch]]] = [[]]
        while self._tokens and self._tokens[-1] != ")":
            if (token := self._tokens.pop()) == "|":
                sequences.append([])
            elif counts := QUANTIFIER.match(token):
                if not sequences[-1]:
                    raise malformed(self._pattern)
                self.loosened += token[counts.end() :] == "+"  # it gives nothing back
                sequences[-1].append(self._repeated(sequences[-1].pop(), counts, wide))
            else:
                sequences[-1].append(self._atom(token, wide, depth))
        return [branch for sequence in sequences for branch in _joined(sequence)]

    def _atom(self, token: str, wide: bool, depth: int) -> list[_Branch]:
        if token in ("^", r"\A", "$", r"\Z", r"\z"):
            return [(_Look("^" if token in ("^", r"\A") else "$", wide=wide),)]
        if token in BOUNDARIES:
            return self._loosely() if self._rough else _Parser(BOUNDARIES[token]).whole(wide)
        if named := REFERENCE.fullmatch(token):
            return self._loosely(self._groups.get("".join(named.groups("")), _Run(_ANYTHING, True)))
        if token.startswith("("):
            return self._group(token, wide, depth)
        if token in ("[", "[]", "\\"):
            raise malformed(self._pattern)
        regex = ANY_LETTER if token == "." and "s" in self._flags else letter(token, wide)
        return [(_Run(f"(?i:{regex})" if "i" in self._flags else regex, single=True),)]

    def _group(self, token: str, wide: bool, depth: int) -> list[_Branch]:
        flags, loosened, names = self._flags, self.loosened, []
        if stated := re.fullmatch(r"\(\?([a-z]*)([:)])", token):
            if set(stated[1]) - set("isu"):
                raise Unenforceable(f"it has the flags {stated[1]}")
            self._flags += stated[1]
            if stated[2] == ")":
                return [()]
        elif captured := re.fullmatch(r"\((?:\?P?<(\w+)>)?", token):
            self._opened += 1
            names = [str(self._opened), *filter(None, captured.groups())]
        self.loosened += token == "(?>"
        inside = self._branches(wide != token.endswith("!"), depth + 1)
        if not self._tokens:
            raise malformed(self._pattern)
        self._tokens.pop()
        self._flags = flags
        if token.endswith(("=", "!")):
            too_far = token.startswith("(?<") and _single(inside) is None
            if self._rough or too_far or self.loosened > loosened:
                return self._loosely()
            return [(_Look(token, tuple(inside), wide),)]
        run = _blind(inside)
        self._groups |= dict.fromkeys(names, run)
        looks = any(isinstance(part, _Look) for branch in inside for part in branch)
        return inside if looks else [(run,)]

    def _repeated(
        self, branches: list[_Branch], counts: re.Match[str], wide: bool
    ) -> list[_Branch]:
        low, comma, high = {"*": ("", ",", ""), "+": ("1", ",", ""), "?": ("", ",", "1")}.get(
            counts[0], counts.groups()
        )
        least, high = int(low or 0), high if comma else low
        if self._rough and max(least, int(high or 0)) > 1:
            self.loosened += 1
            least, high = min(least, 1), ""
        run = _blind(branches)
        repeated = _Run(f"(?:{run.regex}){{{least},{high}}}", run.optional or not least)
        match branches:
            case [(_Run(),)]:
                return [(repeated,)]
            case [(_Look("(?!", inside), _Run(single=True))] if self._tokens[-1:] == ["$"]:
                if not any(map(_optional, inside)):  # `((?!x).)*$` says that no x is ahead
                    ahead = tuple((_Run(_ANYTHING, True), *branch) for branch in inside)
                    return [(_Look("(?!", ahead, wide), repeated)]
        if high and int(high) <= min(least + _UNROLLED, _MAX_BRANCHES):
            return [each for n in range(least, int(high) + 1) for each in _joined([branches] * n)]
        return self._loosely(repeated)

    def _loosely(self, *instead: _Run) -> list[_Branch]:
        self.loosened += 1
        if sum(len(run.regex) for run in instead) > _MAX_COPIED:
            instead = (_Run(_ANYTHING, True),)
        return [instead]


def letter(token: str, wide: bool = False) -> str:
    """A token that matches one character, as a regex."""
    if token == "[^]":
        return ANY_LETTER
    if token == ".":
        return f"(?s:[{_CLASSES[token][wide]}])"
    if not token.startswith("["):
        return item if (item := _item(token, wide)).isalnum() else f"(?s:[{item}])"
    negated, items = token.startswith("[^"), []
    named = set(re.findall(_ESCAPE, token))
    if not negated and any({rf"\{name}", rf"\{name.upper()}"} <= named for name in "dws"):
        return ANY_LETTER  # as [\s\S] is meant
    for ends in _RANGE.findall(token[1 + negated : -1]):
        low, high = (_item(end, wide != negated) if end else "" for end in ends)
        is_range = not any(end.startswith(("[", r"\p", r"\P")) for end in (low, high))
        items.append(low + ("-" if is_range else r"\-") + high if high else low)
    return f"(?s:[{'^' if negated else ''}{''.join(items)}])"


def _item(token: str, wide: bool) -> str:
    """One character or a named class, in a form that holds inside brackets and outside."""
    if token.startswith(("[:", r"\p", r"\P")):
        return token
    if token.startswith("\\"):
        token = token[1:]
        if token in set("dwsDWS"):
            negated = token.isupper()
            return f"[{'^' if negated else ''}{_CLASSES[token.lower()][wide != negated]}]"
        if token[1:] and token[0] == "c":
            return rf"\x{{{ord(token[1]) % 32:x}}}"
        if token[1:]:
            return rf"\x{{{token[1:].strip('{}')}}}"
        if token.isalnum() and token not in _CONTROLS:
            raise Unenforceable(f"it has \\{token}")
        token = _CONTROLS.get(token, token)
    return token if token.isalnum() else rf"\x{{{ord(token):x}}}"


def _blind(branches: list[_Branch]) -> _Run:
    """As one run, which passes over all that looks around."""
    each = ("".join(p.regex for p in branch if isinstance(p, _Run)) for branch in branches)
    return _Run(f"(?:{'|'.join(each)})", any(map(_optional, branches)))


def _single(branches: Sequence[_Branch]) -> str | None:
    """Their regex, if each is one character."""
    if all(len(b) == 1 and isinstance(b[0], _Run) and b[0].single for b in branches):
        return _blind(list(branches)).regex
    return None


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
            if not at_start and _optional(branch[:index]):
                raise Unenforceable("it may look behind at a character before a lookahead")
            ending = f"/{_ANYTHING}{_single(part.inside)}/"
            done = f"""(({done or '""'}) & {"~" if part.kind == "(?<!" else ""}{ending})"""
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
        return f"({done} ({'~' if part.kind.endswith('!') else ''}({ahead}) & {rest}))"
    return f"({done})" if done else '""'
