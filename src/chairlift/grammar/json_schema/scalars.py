"""The strings and constants that a case allows."""

import json
from fractions import Fraction
from typing import Any, NamedTuple

from chairlift.grammar.json_schema.cases import Case, kind_of
from chairlift.grammar.json_schema.formats import FORMATS, LONGEST_OF
from chairlift.grammar.json_schema.matching import found
from chairlift.grammar.json_schema.negation import Own
from chairlift.grammar.json_schema.pattern import ANY_LETTER, Pattern, translate
from chairlift.grammar.json_schema.values import exact

LONGEST = 2**20  # characters; no answer gets that far

Bounds = list[tuple[Fraction, bool]]  # each with whether it is itself excluded


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Constants(NamedTuple):
    values: list[Any]  # scalars


class Text(NamedTuple):
    least: int = 0
    most: int | None = None
    patterns: tuple[Pattern, ...] = ()

    def terminal(self, *conditions: str) -> str:
        length = f"/{ANY_LETTER}{{{self.least},{'' if self.most is None else self.most}}}/"
        return " & ".join([length, *(pattern.terminal for pattern in self.patterns), *conditions])


class Number(NamedTuple):
    whole: bool
    low: int | float | None = None
    high: int | float | None = None
    step: Fraction | None = None
    never_whole: bool = False


Search = tuple[str, bool]  # a pattern, and whether it may not be found


def searches(case: Case) -> list[Search]:
    wanted = case.stated("pattern") + [FORMATS[name] for name in case.stated("format")]
    return [(p, False) for p in wanted] + [(p, True) for p in case.stated(Own.NOT_PATTERN)]


def text_of(case: Case, sought: list[Search], words: list[str], rough: bool = False) -> Text:
    """Texts of the case's lengths that pass these searches, and are none of these words."""
    patterns = [translate(pattern, negated, rough) for pattern, negated in sought]
    if words:
        patterns.append(Pattern(f"~({' | '.join(map(literal, words))})", None))
    return Text(case.least("minLength"), _longest(case), tuple(dict.fromkeys(patterns)))


def constants(case: Case) -> list[Any]:
    """The values that the case lists, or the few of a kind, as far as its other keywords agree."""
    listed = [True, False, None] if case.values is None else [value for _, value in case.values]
    return [value for value in listed if admits(case, value)]


def admits(case: Case, value: Any) -> bool:
    kind = kind_of(value)
    if kind not in case.kinds:
        return False
    if case.values is not None:
        if (kind, value) not in case.values:
            return False
    elif any(value == each and kind == kind_of(each) for each in barred(case)):
        return False
    if kind == "string":
        most = _longest(case)
        fits = case.least("minLength") <= len(value) and (most is None or len(value) <= most)
        return fits and all(found(pattern, value) != negated for pattern, negated in searches(case))
    return kind not in ("integer", "fraction") or _within(case, exact(value))


def barred(case: Case) -> list[Any]:
    return [value for values in case.stated(Own.NOT_ENUM) for value in values]


def bounds(case: Case) -> tuple[Bounds, Bounds]:
    lows, highs = (
        [(exact(bound), False) for bound in case.stated(closed)]
        + [(exact(bound), True) for bound in case.stated(open_)]
        for closed, open_ in [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")]
    )
    return lows, highs


def _longest(case: Case) -> int | None:
    formats = [LONGEST_OF[name] for name in case.stated("format") if name in LONGEST_OF]
    most = min(case.stated("maxLength") + formats, default=None)
    return None if most is None or most > LONGEST else int(most)


def _within(case: Case, value: Fraction) -> bool:
    lows, highs = bounds(case)
    return (
        all(value > low or (value == low and not open_) for low, open_ in lows)
        and all(value < high or (value == high and not open_) for high, open_ in highs)
        and all(value % exact(step) == 0 for step in case.stated("multipleOf"))
        and all(value % exact(step) for step in case.stated(Own.NOT_MULTIPLE))
    )
