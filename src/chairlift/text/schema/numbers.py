"""The numbers that a case allows."""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from typing import Any

from chairlift.text.schema.cases import Case
from chairlift.text.schema.negation import Own
from chairlift.text.schema.scalars import Constants, Number, barred, bounds
from chairlift.text.schema.values import exact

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
            multiples = (low + n * step for n in range(int((high - low) / step) + 1))
            yield Constants([_plain(m) for m in multiples if all(m % each for each in off)])
        else:
            yield from _multiples(low, high, step)


def _listable(low: Fraction, high: Fraction, step: Fraction, off: list[Fraction]) -> bool:
    """Whether the multiples are few, and there is no other way to tell them."""
    return high - low < _LISTED * step and bool(off or not _divisible(low, high, step))


def _divisible(low: Fraction | None, high: Fraction | None, step: Fraction) -> bool:
    """Whether llguidance can find these multiples."""
    reachable = (low or 0) < _LARGEST and (high or 0) > -_LARGEST
    return reachable and max(step.numerator, step.denominator // 10**4) <= _FINEST


def _multiples(low: Fraction | None, high: Fraction | None, step: Fraction) -> Iterator[Number]:
    ten = Fraction(10) ** len(str(step.numerator))
    while step % ten:  # the largest power of ten that divides it
        ten /= 10
    if step == ten or not _divisible(low, high, step):
        plain = None if ten == 1 else ten
        yield Number(ten.denominator == 1, _plain(low), _plain(high), plain)
        return
    # llguidance wants as many places as the step has: 0.50 for 0.25. So 0.5 is a step too.
    units = (Fraction(1, 10**places) for places in range(len(str(ten.denominator))))
    for each in dict.fromkeys(_common_multiple(step, unit) for unit in units):
        first = None if low is None or low < -_LARGEST else math.ceil(low / each) * each
        last = None if high is None or high > _LARGEST else high // each * each
        if first is None or last is None or first <= last:
            plain = None if each == 1 else each
            yield Number(each.denominator == 1, _plain(first), _plain(last), plain)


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
