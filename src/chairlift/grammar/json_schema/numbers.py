"""The numbers that a case allows."""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from typing import Any

from chairlift.grammar.json_schema.cases import Case
from chairlift.grammar.json_schema.negation import Own
from chairlift.grammar.json_schema.scalars import Constants, Number, barred, bounds
from chairlift.grammar.json_schema.values import exact

_LARGEST = 9 * 10**18  # llguidance counts in 64 bits
_FINEST = 10**5  # and it tracks each remainder, so it cannot divide by more
_LISTED = 500
_EDGE = Fraction(sys.float_info.max)


def numbers(case: Case) -> Iterator[Number | Constants]:
    """Ranges that include their ends, with a gap at each number that is barred."""
    steps = list(map(exact, case.stated("multipleOf")))
    if "fraction" not in case.kinds:
        steps.append(Fraction(1))
    step = reduce(_common_multiple, steps) if steps else None
    off = list(map(exact, case.stated(Own.NOT_MULTIPLE)))
    if "integer" not in case.kinds:
        off.append(Fraction(1))
    if step and any(step % each == 0 for each in off):
        return
    holes = sorted({exact(value) for value in barred(case) if type(value) in (int, float)})
    lows, highs = bounds(case)
    for below, above in pairwise([None, *holes, None]):
        low = _least(lows if below is None else [*lows, (below, True)], step)
        tops = highs if above is None else [*highs, (above, True)]
        high = _least([(-bound, open_) for bound, open_ in tops], step)
        high = None if high is None else -high
        if (-_EDGE if low is None else low) > (_EDGE if high is None else high):
            continue
        if step is None:
            never_whole = any(1 % each == 0 for each in off)
            if not (never_whole and low is not None and low == high and low % 1 == 0):
                yield Number(False, _plain(low), _plain(high), never_whole=never_whole)
        elif low is not None and high is not None and _listable(low, high, step, off):
            yield _listed(low, high, step, off)
        else:
            yield from _multiples(low, high, step)


def _listable(low: Fraction, high: Fraction, step: Fraction, off: list[Fraction]) -> bool:
    """Whether the multiples are few, and there is no other way to tell them."""
    if high - low >= _LISTED * step:
        return False
    return (
        bool(off)
        or (high - low < 2 * step.numerator and step % 1 != 0)
        or not _divisible(low, high, step)
    )


def _divisible(low: Fraction | None, high: Fraction | None, step: Fraction) -> bool:
    """Whether llguidance can find these multiples."""
    if (low or 0) > _LARGEST or (high or 0) < -_LARGEST:
        return False
    if max(step.numerator, step.denominator // 10**4) > _FINEST:
        return False
    if step.denominator > _LISTED // 2 and any((end or 0) % step.numerator for end in (low, high)):
        return False  # too many to list, between a bound and the next whole multiple
    for each in _by_places(step):  # it counts the digits in floats, where 0.07 has sixteen
        digits = float(each)
        while digits % 1:
            digits *= 10
        if digits >= 2**32:
            return False
    return True


def _by_places(step: Fraction) -> list[Fraction]:
    """llguidance wants as many places as the step has: 0.50 for 0.25. So 0.5 is a step too."""
    steps, unit = [_common_multiple(step, Fraction(1))], Fraction(1)
    while steps[-1] != step:
        unit /= 10
        steps.append(_common_multiple(step, unit))
    return list(dict.fromkeys(steps))


def _multiples(
    low: Fraction | None, high: Fraction | None, step: Fraction
) -> Iterator[Number | Constants]:
    ten = Fraction(10) ** len(str(step.numerator))
    while step % ten:  # the largest power of ten that divides it
        ten /= 10
    if step == ten or not _divisible(low, high, step):
        yield _stepped(low, high, ten)
        return
    low = None if low is None or low < -_LARGEST else low
    high = None if high is None or high > _LARGEST else high
    # llguidance rounds a bound in floats, so it only gets those that are whole multiples.
    whole = step.numerator
    first = None if low is None else Fraction(math.ceil(low / whole) * whole)
    last = None if high is None else Fraction(high // whole * whole)
    yield from (_stepped(first, last, each) for each in _by_places(step))
    for start, end in ((low, first), (last, high)):
        if start is not None and end is not None and start < end:
            yield _listed(start, end, step, [])


def _stepped(low: Fraction | None, high: Fraction | None, step: Fraction) -> Number:
    return Number(step.denominator == 1, _plain(low), _plain(high), None if step == 1 else step)


def _listed(low: Fraction, high: Fraction, step: Fraction, off: list[Fraction]) -> Constants:
    multiples = (low + n * step for n in range(int((high - low) / step) + 1))
    values = [_plain(each) for each in multiples if all(each % other for other in off)]
    if step % 1:  # or a model that begins 1.0 would have to end with 1.5
        values += [float(value) for value in values if abs(value) < 2**53]
    return Constants(values)


def _least(lows: list[tuple[Fraction, bool]], step: Fraction | None) -> Fraction | None:
    """The least number to write. One that is parsed as an excluded bound is excluded too."""
    found = []
    for low, open_ in lows:
        if step:
            found.append((low // step + 1 if open_ else math.ceil(low / step)) * step)
        elif open_ and abs(low) < 2**53:
            found.append(exact(math.nextafter(low, math.inf)))
        else:
            found.append(low + 1 if open_ else low)
    return max(found, default=None)


def _common_multiple(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _plain(number: Fraction | None) -> Any:
    if number is None:
        return None
    return int(number) if number.denominator == 1 or abs(number) > 2**53 else float(number)
