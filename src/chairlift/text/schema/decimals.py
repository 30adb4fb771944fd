"""Numbers between two bounds, as a terminal. llguidance's own lacks 0.9 below a bound of 0.99."""

from decimal import Decimal

_UNSIGNED = r"/(0|[1-9][0-9]*)(\.[0-9]{1,30})?/"


def between(low: float, high: float) -> str:
    sides = [_unsigned(max(low, 0), high)] if high >= 0 else []
    sides += [f'"-" {_unsigned(max(-high, 0), -low)}'] if low < 0 else []
    return " | ".join(sides)


def _unsigned(low: float, high: float) -> str:
    above = f" & ~/{_below(low, or_equal=False)}/" if low else ""
    return f"({_UNSIGNED} & /{_below(high, or_equal=True)}/{above})"


def _below(bound: float, or_equal: bool) -> str:
    """Built from the last digit: a text is smaller at some place, or the same up to its end."""
    whole, _, fraction = f"{Decimal(repr(abs(bound))):f}".partition(".")
    tail = "0+" if or_equal else None
    may_end = or_equal
    for digit in reversed(fraction.rstrip("0")):
        tail, may_end = _either(_smaller(digit, "[0-9]*"), _same(digit, tail, may_end)), True
    rest = _same("", tail and rf"\.{tail}", may_end)
    for places, digit in enumerate(reversed(whole)):
        rest = _either(_smaller(digit, rf"[0-9]{{{places}}}(\..*)?"), _same(digit, rest, False))
    return str(_either(rf"[0-9]{{0,{len(whole) - 1}}}(\..*)?", rest))


def _smaller(digit: str, rest: str) -> str | None:
    return None if digit == "0" else f"[0-{int(digit) - 1}]{rest}"


def _same(digit: str, rest: str | None, may_end: bool) -> str | None:
    """None stands for no text at all."""
    if rest is None:
        return digit if may_end else None
    return f"{digit}({rest}){'?' * may_end}"


def _either(*ways: str | None) -> str | None:
    return f"({'|'.join(found)})" if (found := [way for way in ways if way is not None]) else None
