"""Dates and numbers as a row writes them, which a small model cannot convert to JSON's forms.

Forced to start with a year, it turns "15 March 2027" into 1531-03-15. So it may copy a date, which
is then read here. It also drops decimal marks, and gives 95632 for "$956.32". It does that even if
it may copy, and to allow only the row's own numbers would rule out ratings and sums. So a number
is mended afterwards.
"""

import math
import re
from calendar import day_name, month_name
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from chairlift.errors import brief
from chairlift.files.cells import date_readings, number_readings

DAY_FIRST, MONTH_FIRST = ORDERS = "day-first", "month-first"

_AGREEING = 0.9  # of the dates that show an order, since a few may be mistyped
_LEAST_CUT = 4  # digits: with fewer, a number may equal the start of another by chance
_RUN_ON = "0" * 20  # more than a word such as "trillion" could stand for


def _named(names: Iterable[str]) -> str:
    """In full or cut to three letters, and in any of the usual cases."""
    words = dict.fromkeys(word for name in names if name for word in (name, name[:3]))
    return f"({'|'.join(form for w in words for form in (w, w.lower(), w.upper()))})\\.?"


_DAY, _YEAR = r"(0?[1-9]|[12][0-9]|3[01])", r"([12][0-9])?[0-9]{2}"
_NTH, _MONTH = f"{_DAY}(st|nd|rd|th|ST|ND|RD|TH|\\.)?", _named([*month_name, "Sept"])
_FORMS = (
    f"[0-9]{{4}}[-/.](0?[1-9]|1[0-2])[-/.]{_DAY}",
    f"{_DAY}[-/.]{_DAY}[-/.]{_YEAR}",
    f"{_NTH}( of | OF | |-){_MONTH}(, | |-){_YEAR}",
    f"{_MONTH} {_NTH},? {_YEAR}",
)
DATE_PATTERN = f"^({_named(day_name)},? )?({'|'.join(_FORMS)})$"

_ORNAMENT = re.compile(rf"^{_named(day_name)},? |(?<=\d)(st|nd|rd|th)| of", re.I)
_SLASHED = re.compile(r"(?<![\d/-])\d\d?([/-])\d\d?\1\d\d(\d\d)?(?![\d/-])")
_NUMERAL = re.compile(r"\d{1,3}(?:[\s'\u2019]\d{3})+(?:[.,]\d+)?(?!\d)|\d+(?:[.,]\d+)*", re.ASCII)


def order_in(texts: Iterable[str]) -> str | None:
    """The order that dates such as 25/12/2027 show, if they agree."""
    shown = Counter[str]()
    for found in (found for text in texts for found in _SLASHED.finditer(text)):
        european, american = date_readings(found[0])
        if bool(european) != bool(american):
            shown[DAY_FIRST if european else MONTH_FIRST] += 1
    return next((order for order in shown if shown[order] >= _AGREEING * shown.total()), None)


def iso_date(written: str, order: str | None) -> str:
    european, american = date_readings(_ORNAMENT.sub("", written))
    if "." in written:  # places that put the month first use no dots
        order = DAY_FIRST
    if european and american and european != american and not order:
        raise ValueError(
            f"{brief(written)} may have the day or the month first: pass --dates {DAY_FIRST} or "
            f"--dates {MONTH_FIRST}, with --retry-failed"
        )
    if not (day := (american or european) if order == MONTH_FIRST else (european or american)):
        raise ValueError(f"{brief(written)} is not a date")
    return day.isoformat()


def mended(number: Any, text: str) -> Any:
    """The text's number with the same digits, unless the text has this very number."""
    size, digits = abs(float(str(number))), _digits(str(number))
    written: set[float] = set()
    alike: set[float] = set()
    for numeral in set(_NUMERAL.findall(text.replace("\xa0", " ").replace("\u202f", " "))):
        with suppress(ValueError):  # as for a date with dots
            readings = [each for each in number_readings(numeral) if each is not None]
            written.update(readings)
            if _garbles(digits, numeral):
                alike.add(readings[-1])
    if size in written or len(alike) != 1:
        return number
    (meant,) = alike
    is_product = any(math.isclose(meant * factor, size) for factor in written)  # 100 at 12.50
    return number if is_product else math.copysign(meant, float(str(number)))


def _garbles(digits: str, numeral: str) -> bool:
    """Whether they are the numeral's: all, or cut at its last mark, or run on with zeros."""
    own, cut = _digits(numeral), _digits(re.sub(r"[.,]\d+$", "", numeral))
    runs_on = digits.endswith(_RUN_ON) and digits.rstrip("0") == own.rstrip("0")
    return digits == own or (digits == cut and len(cut) >= _LEAST_CUT) or runs_on


def _digits(numeral: str) -> str:
    return re.sub(r"\D", "", numeral)
