"""The strings and numbers that a case allows."""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

from chairlift.text.schema import lexer
from chairlift.text.schema.cases import Case, kind_of
from chairlift.text.schema.formats import FORMATS, INTEGER_FORMATS
from chairlift.text.schema.negation import Own
from chairlift.text.schema.pattern import Pattern, translate

LONGEST = 2**20  # characters; no answer gets that far
_LARGEST = 9 * 10**18  # llguidance counts in 64 bits
_PLACES = 12  # so that a number beside a bound is not rounded across it when it is parsed
_FINEST = 10**5  # llguidance tracks each remainder, so multiples of a larger number are listed
_LISTED = 250  # on each side of zero
_UNITS = 20  # whole numbers on each side between which lie those that may not be whole


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Constants(NamedTuple):
    values: list[Any]  # scalars


class Text(NamedTuple):
    least: int = 0
    most: int | None = None
    patterns: tuple[Pattern, ...] = ()

    def terminal(self, *conditions: str) -> str:
        length = f"/(?s:.{{{self.least},{'' if self.most is None else self.most}}})/"
        return " & ".join([length, *(pattern.terminal for pattern in self.patterns), *conditions])

    def admits(self, value: str) -> bool:
        fits = self.least <= len(value) and (self.most is None or len(value) <= self.most)
        return fits and all(lexer.matches(pattern.terminal, value) for pattern in self.patterns)


class Number(NamedTuple):
    whole: bool
    low: int | float | None = None
    high: int | float | None = None
    step: int | float | None = None


def text_of(case: Case, formats: bool = True) -> Text:
    sources = case.stated("pattern")
    sources += [FORMATS[name] for name in case.stated("format") if formats and name in FORMATS]
    patterns = [
        *map(translate, sources),
        *(translate(p, True) for p in case.stated(Own.NOT_PATTERN)),
    ]
    if barred := [literal(value) for value in _barred(case) if isinstance(value, str)]:
        patterns.append(Pattern(f"~({' | '.join(barred)})", None))
    most = case.most("maxLength")
    most = None if most is None or most > LONGEST else most
    return Text(case.least("minLength"), most, tuple(dict.fromkeys(patterns)))


def constants(case: Case) -> list[Any]:
    """The values that the case lists, or the few of a kind, as far as its other keywords agree."""
    listed: list[Any] = (
        [True, False, None] if case.values is None else [value for _, value in case.values]
    )
    barred = {(kind_of(value), value) for value in _barred(case)}
    values = [v for v in listed if kind_of(v) in case.kinds and (kind_of(v), v) not in barred]
    if any(isinstance(value, str) for value in values):
        text = text_of(case, formats=False)  # whoever lists a value knows its format best
        values = [v for v in values if not isinstance(v, str) or text.admits(v)]
    return [v for v in values if type(v) not in (int, float) or _within(case, _exact(v))]


def numbers(case: Case) -> Iterator[Number | Constants]:
    """Ranges that include their ends, with a gap at each number that is barred."""
    steps = [
        *map(_exact, case.stated("multipleOf")),
        *[Fraction(1)] * ("fraction" not in case.kinds),
    ]
    step = reduce(_common_multiple, steps) if steps else None
    whole = step is not None and step.denominator == 1
    holes = [_exact(value) for value in _barred(case) if type(value) in (int, float)]
    lows, highs = _bounds(case)
    if "integer" not in case.kinds:
        middle = round(min([max([Fraction(0), *(b for b, _ in lows)]), *(b for b, _ in highs)]))
        holes += map(Fraction, range(middle - _UNITS, middle + _UNITS + 1))
        lows, highs = [*lows, (holes[-1] - 2 * _UNITS, True)], [*highs, (holes[-1], True)]
    if not (lows or highs or holes or case.stated("multipleOf")):
        yield Number(whole)
        return
    for below, above in pairwise([Fraction(-_LARGEST), *sorted(set(holes)), Fraction(_LARGEST)]):
        low: Fraction = max(_inward(*bound, step) for bound in [*lows, (below, True)])
        high: Fraction = min(
            -_inward(-bound, open_, step) for bound, open_ in [*highs, (above, True)]
        )
        if step and max(step.numerator, step.denominator // 10**4) > _FINEST:
            first = math.ceil(max(low, min(high, Fraction(0)) - _LISTED * step) / step)
            multiples = (n * step for n in range(first, first + 2 * _LISTED))
            yield Constants([_plain(each) for each in multiples if each <= high])
        elif low <= high:
            yield Number(whole, _plain(low), _plain(high), _plain(step) if step else None)


def _barred(case: Case) -> list[Any]:
    listed = (value for values in case.stated(Own.NOT_ENUM) for value in values)
    return [value for value in listed if not isinstance(value, list | dict)]


_Bounds = list[tuple[Fraction, bool]]  # each with whether it is itself excluded


def _bounds(case: Case) -> tuple[_Bounds, _Bounds]:
    ranges = [INTEGER_FORMATS[name] for name in case.stated("format") if name in INTEGER_FORMATS]
    lows, highs = (
        [(_exact(bound), False) for bound in case.stated(closed) + [r[side] for r in ranges]]
        + [(_exact(bound), True) for bound in case.stated(open_)]
        for side, (closed, open_) in enumerate(
            [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")]
        )
    )
    return lows, highs


def _within(case: Case, value: Fraction) -> bool:
    lows, highs = _bounds(case)
    return (
        all(value > low or (value == low and not open_) for low, open_ in lows)
        and all(value < high or (value == high and not open_) for high, open_ in highs)
        and all(value % _exact(step) == 0 for step in case.stated("multipleOf"))
    )


def _inward(low: Fraction, open_: bool, step: Fraction | None) -> Fraction:
    """The least number to write. It has few enough digits to pass through a float unchanged."""
    unit = Fraction(10) ** (len(str(abs(int(low)))) - _PLACES - 3)
    if step and unit <= step:
        unit = step
    return (low // unit + 1 if open_ else math.ceil(low / unit)) * unit


def _common_multiple(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _exact(number: int | float) -> Fraction:
    """As it was written, and not as a float holds it."""
    return Fraction(repr(number))


def _plain(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)
