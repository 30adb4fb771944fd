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
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from chairlift.errors import brief
from chairlift.files.cells import date_readings, number_readings

DAY_FIRST, MONTH_FIRST = ORDERS = "day-first", "month-first"

_AGREEING = 0.9  # of the dates that show an order, since a few may be mistyped
_LAST_SHORT_YEAR = 2049  # that two digits can mean
_LEAST_DIGITS = 3  # with fewer, two numbers often have the same by chance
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
    f"{_MONTH} {_NTH},? [12][0-9]{{3}}",  # or the 10 of "May 3, 10 am" could pass for a year
)
DATE_PATTERN = f"^({_named(day_name)},? )?({'|'.join(_FORMS)})$"

_ORNAMENT = re.compile(rf"^{_named(day_name)},? |(?<=\d)(st|nd|rd|th)| of", re.I)
_NUMERIC_DATE = re.compile(r"(?<![\d/.-])\d\d?([/.-])\d\d?\1\d\d(\d\d)?(?![\d/-])")
_DAY_AND_MONTH = re.compile(
    rf"\b({_NTH}( of | OF | |-)?{_MONTH}|{_MONTH} {_NTH})(?![a-z])|\d/\d|\d[.-]\d\d?[.-]\d"
)
_NUMERAL = re.compile(r"[0-9]+(?:[.,][0-9]+)*")
_SPACED_NUMERAL = re.compile(r"[0-9]{1,3}(?:[ \xa0\u202f'\u2019][0-9]{3})+(?:[.,][0-9]+)?(?!\d)")
_FRACTION = re.compile(r"[.,](\d\d?|\d{4,})$")  # three digits may be thousands


def order_in(texts: Iterable[str]) -> str | None:
    """The order that dates such as 25/12/2027 show, if they agree."""
    shown = Counter[str]()
    for found in (found for text in texts for found in _NUMERIC_DATE.finditer(text)):
        european, american = date_readings(found[0])
        if found[1] != "." and bool(european) != bool(american):  # 1.13.20 may be a version
            shown[DAY_FIRST if european else MONTH_FIRST] += 1
    return next((order for order in shown if shown[order] >= _AGREEING * shown.total()), None)


def iso_date(answer: str, text: str, order: str | None) -> str:
    written = _source(_ORNAMENT.sub("", answer), text)
    european, american = date_readings(written)
    if not order and "." in written:  # which is the custom where dates have dots
        order = DAY_FIRST
    if european and american and european != american and not order:
        raise ValueError(
            f"{brief(written)} may have the day or the month first: pass --dates {DAY_FIRST} or "
            f"--dates {MONTH_FIRST}, with --retry-failed"
        )
    day = european or american
    if american and order == MONTH_FIRST:
        day = american
    if not day:
        raise ValueError(f"{brief(written)} is not a date")
    if day.year > _LAST_SHORT_YEAR and str(day.year) not in written:
        day = day.replace(year=day.year - 100)
    return day.isoformat()


def check_year(iso: str, text: str) -> None:
    """A date must have a year, so the model invents one if the text has none.

    A neighbouring year counts, since a date may be reckoned from today's.
    """
    near = (str(int(iso[:4]) + step) for step in (-1, 0, 1))
    is_short = re.search(rf"\d\D{{1,16}}{iso[2:4]}(?!\d)", text)  # after a day, as in 3 May 27
    if not is_short and not any(year.zfill(4) in text for year in near):
        raise ValueError(
            f"the model gave {iso}, but the row has no such year: if your rows leave the year "
            "out, state it in --prompt"
        )


def mentions_a_date(text: str) -> bool:
    return bool(_DAY_AND_MONTH.search(text))


def mended(number: Any, text: str, taken: Collection[Any] = ()) -> Any:
    """The text's decimal number whose digits the model has garbled into `number`, if there is one.

    `number` stands if the text has it too, or if it is a product, as of 100 and 12.50. A value
    that another field has `taken` is not what this one means.
    """
    size, digits = abs(float(str(number))), _digits(str(number))
    written: set[float] = set()
    garbled: set[float] = set()
    for numeral in {*_NUMERAL.findall(text), *_SPACED_NUMERAL.findall(text)}:
        with suppress(ValueError):  # as for a date with dots
            readings = {each for each in number_readings(numeral) if each is not None}
            written |= readings
            if _is_garbled(numeral, into=digits):
                garbled |= readings
    garbled.difference_update(taken)
    if size in written or len(garbled) != 1:
        return number
    (meant,) = garbled
    is_product = any(math.isclose(meant * factor, size) for factor in written)
    return number if is_product else math.copysign(meant, float(str(number)))


def _source(answer: str, text: str) -> str:
    """The text's own date, if the model has converted that and so guessed its order."""
    if answer in text:
        return answer
    days = set(date_readings(answer)) - {None}
    dates = (found[0] for found in _NUMERIC_DATE.finditer(text))
    return next((each for each in dates if days.intersection(date_readings(each))), answer)


def _is_garbled(numeral: str, into: str) -> bool:
    """By losing its decimal mark or its fraction, or by running on with zeros."""
    digits, whole = _digits(numeral), _digits(_FRACTION.sub("", numeral))
    if digits == whole or len(digits) < _LEAST_DIGITS:
        return False
    runs_on = into.endswith(_RUN_ON) and into.rstrip("0") == digits.rstrip("0")
    return into == digits or (into == whole and len(whole) > _LEAST_DIGITS) or runs_on


def _digits(numeral: str) -> str:
    return re.sub(r"\D", "", numeral)
