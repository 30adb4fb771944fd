"""Numbers and times as spreadsheets spell them. A ValueError's text follows the quoted value.

`decimal_comma` says that the file could come from a place where 1,5 is one and a half.
"""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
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
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE = re.compile(
    r"(\w+)[-/. ]+(\w+)[-/., ]+(\d+),?[ t]+(\d+):(\d+)(?::(\d+(?:[.,]\d+)?))? ?([ap]m)?"
)


def whole_number(value: Any, decimal_comma: bool) -> int:
    """A count has no fraction, so 1.234 has a thousands mark. Only 1.000 can be read both ways."""
    if type(value) is int:
        return value
    european, american = _numbers(value)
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
        european, american = (n and n * unit for n in _numbers(text))
        if not decimal_comma:
            european = american = european if american is None else american
        return Readings(european, american, "number")
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        form = "date with a zone" if time.tzinfo else "date"
        return Readings(_seconds(time), _seconds(time), form)
    if not (found := _DATE.fullmatch(text.lower())):
        raise ValueError("is neither seconds nor a date and time such as 2024-02-01 18:15:46.68")
    a, b, c, hour, minute, second, half = found.groups()
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)

    def reading(year: str, month: str, day: str) -> float | None:
        with suppress(ValueError, OverflowError):
            number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
            century = 2000 if len(year) < 3 else 0
            time = datetime(century + int(year), number, int(day), hours, int(minute))
            return _seconds(time) + float((second or "0").replace(",", "."))
        return None

    year_first = a.isdigit() and len(a) == 4
    both = (reading(a, b, c),) * 2 if year_first else (reading(c, b, a), reading(c, a, b))
    if both == (None, None):
        raise ValueError("is not a date")
    return Readings(both[0], both[1], "date")


def _numbers(value: Any) -> tuple[float | None, float | None]:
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
