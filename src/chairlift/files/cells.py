"""Numbers and times as spreadsheets spell them. A ValueError's text follows the quoted value.

`decimal_comma` says that the file could come from a place where 1,5 is one and a half.
"""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Any, NamedTuple


class Readings(NamedTuple):
    """A cell such as 1.200 or 01/02 by each convention; None where that reading is impossible."""

    european: float | None
    american: float | None
    form: str


_SPACING = re.compile(r"[\s'\u2019_]")
_AMERICAN_NUMBER = re.compile(
    r"[-+]?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?)"
)
_SWAP_MARKS = str.maketrans(",.", ".,")
_DATE_AND_TIME = re.compile(r"(.*\d),?[ t]+(\d+:\d+)(?:(:\d+)([.,]\d+)?)? ?([ap]m)?")

# Formats for strptime, once separators are spaces and months have three letters.
_EITHER_DATES = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y")
_EUROPEAN_DATES = (*_EITHER_DATES, "%d %m %Y", "%d %m %y")
_AMERICAN_DATES = (*_EITHER_DATES, "%m %d %Y", "%m %d %y")
_TIMES = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p")


def whole_number(value: Any, decimal_comma: bool) -> int:
    """A count has no fraction, so 1.234 has a thousands mark. Only 1.000 can be read both ways."""
    if type(value) is int:
        return value
    european, american = number_readings(value)
    if not isinstance(value, str) or (american is not None and "," in value and not decimal_comma):
        european = None
    whole = {int(n) for n in (european, american) if n is not None and n.is_integer()}
    if len(whole) > 1:
        raise ValueError("may have a decimal mark or a thousands mark: write it without either")
    if not whole:
        raise ValueError("is not a whole number")
    return whole.pop()


def parse_time(value: Any, decimal_comma: bool, unit: float) -> Readings:
    """In seconds. A bare number counts in `unit` seconds."""
    text = str(value).strip()
    if ":" not in text:
        european, american = (n and n * unit for n in number_readings(text))
        if not decimal_comma:
            european = american = european if american is None else american
        return Readings(european, american, "number")
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        form = "date with a zone" if time.tzinfo else "date"
        return Readings(_seconds(time), _seconds(time), form)
    if not (found := _DATE_AND_TIME.fullmatch(text.lower())):
        raise ValueError("is neither seconds nor a date and time such as 2024-02-01 18:15:46.68")
    written, minutes, seconds, fraction, half = found.groups("")
    days = date_readings(written)
    if not (clock := _strptime(minutes + seconds + half, _TIMES)) or not any(days):
        raise ValueError("is not a date")
    extra = float("0" + fraction.replace(",", "."))  # strptime takes only six digits of it
    european, american = (
        _seconds(datetime.combine(day, clock.time())) + extra if day else None for day in days
    )
    return Readings(european, american, "date")


def date_readings(text: str) -> tuple[date | None, date | None]:
    """With the day before the month, and after it."""
    text = " ".join(word[:3] if word.isalpha() else word for word in re.split("[-/., ]+", text))
    european, american = (_strptime(text, each) for each in (_EUROPEAN_DATES, _AMERICAN_DATES))
    return european and european.date(), american and american.date()


@lru_cache(maxsize=256)  # a trace repeats its dates, and each format that fails is slow
def _strptime(text: str, formats: tuple[str, ...]) -> datetime | None:
    for form in formats:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    return None


def number_readings(value: Any) -> tuple[float | None, float | None]:
    """With a decimal comma, and with a decimal point."""

    def read(text: str) -> float | None:
        number = float(text.replace(",", "")) if _AMERICAN_NUMBER.fullmatch(text) else math.nan
        return number if math.isfinite(number) else None

    text = _SPACING.sub("", str(value))
    if (both := (read(text.translate(_SWAP_MARKS)), read(text))) == (None, None):
        raise ValueError("is not a number")
    return both


def _seconds(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
