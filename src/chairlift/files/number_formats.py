"""A cell as a spreadsheet shows it, by its number format (ECMA-376, part 1, 18.8.31).

Padding and colours are left out. Names and marks are English, whatever the format's locale.
"""

import operator
import re
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal, localcontext
from fractions import Fraction
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from openpyxl.utils.datetime import from_excel

GENERAL = "General"
DIGITS = 15  # all that Excel keeps of a number

_TOKEN = re.compile(
    r'"(?P<quoted>[^"]*)"?|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|[_*].'
    r"|\[(?P<test>[<>=]+)\s*(?P<bound>-?\d+(?:\.\d+)?)\]"
    r"|(?P<code>general|\[(?:h+|m+|s+)\]|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|[0#?.,%/@;])"
    r"|(?P<calendar>g+|e+|b+|a{3,})|\[[^\]]*\]|(?P<other>.)",
    re.IGNORECASE | re.DOTALL,
)
_TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "<>": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_PLACES = {"0": "0", "?": " ", "#": ""}  # a digit's place, and what fills it if there is none
_LONGEST = 255  # Excel's own limit on a format
_ARITHMETIC = Context(prec=1000, rounding=ROUND_HALF_UP)  # room for any float in any format


class _Token(NamedTuple):
    code: str  # in lower case. It is empty for mere text
    text: str


class _Section(NamedTuple):
    tokens: list[_Token]
    test: tuple[str, float] | None

    def has(self, *codes: str) -> bool:
        return any(token.code in codes for token in self.tokens)


def show(value: float | str, form: str, epoch: datetime) -> str:
    """A date is a number of days since `epoch`."""
    sections = _sections(form)
    if isinstance(value, str):
        if len(sections) < 4 and not sections[-1].has("@"):
            return value
        return "".join(value if code == "@" else text for code, text in sections[-1].tokens)
    section, signed = _section_for(value, sections)
    with localcontext(_ARITHMETIC), suppress(ValueError, ArithmeticError):
        if any(_is_time(code) for code, _ in section.tokens):
            return _date(value, section.tokens, epoch).strip()
        text = " ".join(_number(abs(value), section).split())
        is_zero = section.has(*_PLACES) and not re.search("[1-9]", text)
        return f"-{text}" if signed and value < 0 and text and not is_zero else text
    return _general(value)  # as for a date past the year 9999, where Excel shows only ####


@lru_cache(maxsize=1024)
def _sections(form: str) -> list[_Section]:
    """Up to four: for positive numbers, negative ones, zero and text."""
    sections = [_Section([], None)]
    for found in _TOKEN.finditer(form if 0 < len(form) <= _LONGEST else GENERAL):
        tokens = sections[-1].tokens
        if found["code"] == ";":
            sections.append(_Section([], None))
        elif found["test"] in _TESTS:
            sections[-1] = _Section(tokens, (found["test"], float(found["bound"])))
        elif found["code"]:
            tokens.append(_Token(found["code"].lower(), found["code"]))
        elif found["calendar"]:
            tokens.append(_Token("calendar", found["calendar"]))
        elif text := found["quoted"] or found["escaped"] or found["currency"] or found["other"]:
            tokens.append(_Token("", text))
    return sections


def _section_for(value: float, sections: list[_Section]) -> tuple[_Section, bool]:
    """And whether it leaves a minus sign to be added."""
    if sections[-1].has("@") and not any(_is_time(code) for code, _ in sections[-1].tokens):
        sections = sections[:-1]
    usual = [(">" if len(sections) > 2 else ">=", 0.0), ("<", 0.0)]
    for index, section in enumerate(sections[:3]):
        if not section.test and index == min(len(sections), 3) - 1:
            negatives_only = index == 1 and sections[0].test in (None, (">=", 0), (">", 0))
            return section, not negatives_only
        test, bound = section.test or usual[index]
        if _TESTS[test](value, bound):
            return section, not (test in ("<", "<=", "=") and bound <= 0)
    return _sections(GENERAL)[0], True


def _general(value: float) -> str:
    """Whatever the column's width, which in Excel decides how many digits there are."""
    if isinstance(value, int):
        return str(value)
    text = f"{value + 0.0:.{DIGITS}G}"
    return format(Decimal(text), "f") if 1e-9 <= abs(value) < 1 else text


def _number(value: float, section: _Section) -> str:
    tokens, number = section.tokens, Decimal(_general(value))
    if section.has("general") or not section.has(*_PLACES):
        return "".join(_general(value) if code == "general" else text for code, text in tokens)
    codes = [token.code for token in tokens]
    if "%" in codes:
        number *= 100
    for at, code in enumerate(codes):
        if code in ("e+", "e-"):
            return _scientific(number, tokens[:at], tokens[at], tokens[at + 1 :])
        if code == "/" and at and codes[at - 1] in _PLACES and at + 1 < len(codes):
            return _fraction(number, tokens[:at], tokens[at + 1 :])
    return _fixed(number, tokens)


def _fixed(number: Decimal, tokens: list[_Token]) -> str:
    """A comma between digits groups thousands, and one after them divides by a thousand."""
    kept: list[_Token] = []
    grouped = False
    for at, token in enumerate(tokens):
        if token.code != "," or not kept or kept[-1].code not in (*_PLACES, "."):
            kept.append(token)
        elif next((code for code, _ in tokens[at:] if code != ","), "") in _PLACES:
            grouped = True
        else:
            number /= 1000
    before, after = _split_at_point(kept)
    whole, _, decimals = f"{number:.{_places(after)}f}".partition(".")
    digits = list(decimals.rstrip("0"))
    texts = [(digits.pop(0) if digits else _PLACES[c]) if c in _PLACES else t for c, t in after]
    return _whole(whole, before, grouped) + "".join(texts)


def _whole(digits: str, tokens: list[_Token], grouped: bool = False) -> str:
    """Digits fill their places from the right, and the first place takes all that are left."""
    if not _places(tokens):
        tokens = [*tokens, _Token("#", "#")]
    left, places, texts, count = digits.lstrip("0"), _places(tokens), [], 0
    for code, text in reversed(tokens):
        if code not in _PLACES:
            texts.append(text)
            continue
        places -= 1
        left, taken = (left[:-1], left[-1:]) if places else ("", left)
        for digit in reversed(taken or _PLACES[code]):
            is_thousand = grouped and count and count % 3 == 0 and digit != " "
            texts.append(digit + "," if is_thousand else digit)
            count += 1
    return "".join(reversed(texts))


def _scientific(number: Decimal, before: list[_Token], mark: _Token, after: list[_Token]) -> str:
    whole, decimals = map(_places, _split_at_point(before))
    step = max(whole, 1)  # with ##0.0E+0, exponents are multiples of three
    exponent = number.adjusted() // step * step if number else 0
    if Decimal(f"{number.scaleb(-exponent):.{decimals}f}") >= 10**step:
        exponent += step
    sign = "-" if exponent < 0 else mark.text[1].replace("-", "")
    mantissa = _fixed(number.scaleb(-exponent), before)
    return mantissa + mark.text[0] + sign + _whole(str(abs(exponent)), after)


def _fraction(number: Decimal, before: list[_Token], after: list[_Token]) -> str:
    above = len([*takewhile(lambda token: token.code in _PLACES, reversed(before))])
    below = [*takewhile(lambda token: token.code in _PLACES or token.text.isdigit(), after)]
    stated, before = "".join(token.text for token in below), before[:-above]
    if stated.isdigit() and int(stated):
        denominator = int(stated)
    else:
        denominator = Fraction(number).limit_denominator(10 ** len(below) - 1).denominator
    numerator = int((number * denominator).to_integral_value())
    ending = "".join(token.text for token in after[len(below) :])
    if not _places(before):
        return f"{_whole('', before)}{numerator}/{denominator}{ending}"
    whole, numerator = divmod(numerator, denominator)
    if numerator:
        return f"{_fixed(Decimal(whole), before)}{numerator}/{denominator}{ending}"
    return (_fixed(Decimal(whole), before).strip() or "0") + ending


def _split_at_point(tokens: list[_Token]) -> tuple[list[_Token], list[_Token]]:
    point = next((at for at, token in enumerate(tokens) if token.code == "."), len(tokens))
    return tokens[:point], tokens[point:]


def _places(tokens: list[_Token]) -> int:
    return sum(token.code in _PLACES for token in tokens)


def _is_time(code: str) -> bool:
    return code.startswith(("y", "m", "d", "h", "s", "[", "a"))


def _date(days: float, tokens: list[_Token], epoch: datetime) -> str:
    codes = [token.code for token in tokens]
    decimals = min(codes.count("0"), 3)
    exact = Decimal(f"{Decimal(abs(days)) * 86400:.{decimals}f}")
    seconds, fraction = int(exact), f"{exact % 1:.3f}"[2:]
    day = from_excel(max(seconds // 86400, 1), epoch)
    moment = day + timedelta(seconds=seconds % 86400)
    if "calendar" in codes:  # an era's or another calendar's, which has no English form
        return moment.isoformat(" ").removesuffix(" 00:00:00")
    hour = (moment.hour % 12 or 12) if "am/pm" in codes or "a/p" in codes else moment.hour
    half = "AM" if moment.hour < 12 else "PM"
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second}
    numbers |= {"[h": seconds // 3600, "[m": seconds // 60, "[s": seconds}
    names = {"ddd": "%a", "dddd": "%A", "mmm": "%b", "mmmm": "%B", "y": "%y", "yy": "%y"}
    texts, minutes, decimal = ["-" if days < 0 else ""], _minutes(codes), iter(fraction)
    for at, (code, text) in enumerate(tokens):
        if at in minutes:
            text = f"{moment.minute:0{len(code)}}"
        elif code == "mmmmm":
            text = f"{moment:%B}"[0]
        elif code[:4] in names or code.startswith("y"):
            text = moment.strftime(names.get(code[:4], "%Y"))
        elif code in ("am/pm", "a/p"):
            text = half if code == "am/pm" else text[0 if half == "AM" else 2]
        elif _is_time(code):
            unit = code[:2] if code.startswith("[") else code[0]
            text = f"{numbers[unit]:0{min(len(code.strip('[]')), 2)}}"
        elif code in ("0", "@"):
            text = next(decimal, "0") if code == "0" else ""
        texts.append(text)
    return "".join(texts)


def _minutes(codes: list[str]) -> set[int]:
    """The places where `m` means minutes and not months: after hours, or before seconds."""
    parts = [(at, code.strip("[]")) for at, code in enumerate(codes) if _is_time(code)]
    units = " " + "".join(code[0] for _, code in parts) + " "
    return {
        at
        for index, (at, _) in enumerate(parts)
        if codes[at] in ("m", "mm") and (units[index] == "h" or units[index + 2] == "s")
    }
