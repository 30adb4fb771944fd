"""Numbers between two bounds, as a terminal. llguidance's own lacks 0.9 below a bound of 0.99."""

import sys
from decimal import Decimal

# With more digits than these, a number would not parse, or would parse as infinity.
INTEGER = "(0|[1-9][0-9]{0,99})"
_PLACES = 30
_FRACTION = rf"(\.[0-9]{{1,{_PLACES}}})?"
_MANTISSAS = ("[1-9]" + _FRACTION, rf"0\.[1-9][0-9]{{0,{_PLACES - 1}}}")
_REAL = f"{INTEGER}{_FRACTION}|({'|'.join(_MANTISSAS)})[eE][+-]?[0-9]{{1,3}}"
_ANY_FRACTION = r"(\.[0-9]+)?"

Bound = int | float | None


def between(low: Bound, high: Bound, form: str | None = None) -> str:
    """`form` is a regex for the digits, which have no exponent then."""
    largest = sys.float_info.max
    least = Decimal(repr(-largest if low is None else max(low, -largest)))
    most = Decimal(repr(largest if high is None else min(high, largest)))
    sides = []
    if most >= 0:
        sides.append(_unsigned(max(least, Decimal(0)), most.copy_abs(), form))
    if least < 0:
        sides.append(f'"-" {_unsigned(min(most, Decimal(0)).copy_abs(), least.copy_abs(), form)}')
    return " | ".join(sides)


def multiples_of_ten(power: int) -> str:
    """The form of the multiples of 10 to this power."""
    if power < 0:
        return rf"{INTEGER}(\.[0-9]{{1,{-power}}})?"
    return f"0|[1-9][0-9]{{0,99}}0{{{power}}}" if power else INTEGER


def _unsigned(low: Decimal, high: Decimal, form: str | None) -> str:
    def below(bound: Decimal, or_equal: bool) -> str:
        scientific = [] if form or not bound else _scientific_below(bound, or_equal)
        return "|".join([_below(bound, or_equal), *scientific])

    conditions = [f"/{form or _REAL}/", f"/{below(high, True)}/"]
    if low:
        conditions.append(f"~/{below(low, False)}/")
    if not form and Decimal("1e-20") < high < 10:
        # A model that begins a score from 0 to 1 with an 8 would have to end it as 8e-9.
        conditions.append(f"/({_below(high, True)})([eE].*)?/")
    return f"({' & '.join(conditions)})"


def _scientific_below(bound: Decimal, or_equal: bool) -> list[str]:
    """A smaller exponent, or the same one with a smaller mantissa."""
    ways, digits = [], "".join(map(str, bound.as_tuple().digits))
    for start, mantissa, power in (
        ("[1-9]", f"{digits[0]}.{digits[1:]}", bound.adjusted()),
        ("0", f"0.{digits}", bound.adjusted() + 1),
    ):
        size = str(abs(power))
        if power > 0:
            smaller, same = rf"-[0-9]+|\+?0*({_smaller(size)})", rf"\+?0*{size}"
        else:
            smaller, same = f"-0*({_larger(size)})", f"-0*{size}" if power else "[+-]?0+"
        ways.append(f"{start}[.0-9]*[eE]({smaller})")
        ways.append(f"({_below(Decimal(mantissa), or_equal, start)})[eE]{same}")
    return ways


def _below(bound: Decimal, or_equal: bool, start: str = "") -> str:
    """A smaller whole part, or the same one with a smaller fraction."""
    whole, _, fraction = f"{bound:f}".partition(".")
    if len(whole) > 100:
        return "[.0-9]+"
    fraction = fraction.rstrip("0")
    if len(fraction) > _PLACES:  # no text is equal to it
        fraction, or_equal = fraction[:_PLACES].rstrip("0"), True
    smaller = _smaller(whole, lowest=1 if start == "[1-9]" else 0)
    ways = [f"({smaller}){_ANY_FRACTION}"] if smaller else []
    tail = "0*" if or_equal else ""  # built from the last digit; with none, nothing may follow
    for digit in reversed(fraction):
        options = [f"[0-{int(digit) - 1}][0-9]*"] if digit != "0" else []
        options += [digit + tail] if tail else []
        tail = f"({'|'.join(options)})?"
    if tail:
        ways.append(rf"{whole}(\.{tail})?")
    return "|".join(ways) or "-"


def _smaller(whole: str, lowest: int = 0) -> str:
    ways = [f"[0-9]{{1,{len(whole) - 1}}}"] if whole[1:] else []
    for index, digit in enumerate(map(int, whole)):
        if digit > lowest:
            ways.append(f"{whole[:index]}[{lowest}-{digit - 1}]{_digits(len(whole) - index - 1)}")
    return "|".join(ways)


def _larger(whole: str) -> str:
    ways = [f"[1-9][0-9]{{{len(whole)},}}"]
    for index, digit in enumerate(map(int, whole)):
        if digit < 9:
            ways.append(f"{whole[:index]}[{digit + 1}-9]{_digits(len(whole) - index - 1)}")
    return "|".join(ways)


def _digits(count: int) -> str:
    return f"[0-9]{{{count}}}" if count else ""
