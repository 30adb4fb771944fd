"""Numbers and times as spreadsheets spell them. A ValueError's text follows the quoted value.

`decimal_comma` says that the file could come from a place where 1,5 is one and a half.
"""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple


class Moment(NamedTuple):
    """Seconds, by each reading of a date such as 01/02; None where that reading is impossible."""

    day_first: float | None
    month_first: float | None
    form: str = "date"


_SPACING = re.compile(r"[\s'\u2019_]")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_DATE = re.compile(
    r"(\d+)[-/.](\d+)[-/.](\d+),?[ T]+(\d+):(\d+)(?::(\d+(?:[.,]\d+)?))? ?([ap]m)?", re.IGNORECASE
)


def number(value: Any, decimal_comma: bool) -> float:
    text = _SPACING.sub("", str(value))
    if (grouped := _GROUPED.fullmatch(text)) and grouped[2]:
        text = text.replace(grouped[1], "")
    elif "," in text and "." in text:
        text = text.replace(min(",.", key=text.rfind), "")
    elif grouped and grouped[1] == "," and not decimal_comma:
        text = text.replace(",", "")
    try:
        if math.isfinite(result := float(text.replace(",", "."))):
            return result
    except ValueError:
        pass
    raise ValueError("is not a number")


def whole_number(value: Any, decimal_comma: bool) -> int:
    if type(value) is int:
        return value
    text = _SPACING.sub("", str(value))
    if isinstance(value, str) and (grouped := _GROUPED.fullmatch(text)):
        # A count has no fraction, so 1.234 has a thousands mark. Only 1.000 can be read both ways.
        if grouped[2] or not text.endswith("000") or (grouped[1] == "," and not decimal_comma):
            return int(text.replace(grouped[1], ""))
        raise ValueError("may have a decimal mark or a thousands mark: write it without either")
    if not (result := number(value, decimal_comma)).is_integer():
        raise ValueError("is not a whole number")
    return int(result)


def moment(value: Any, decimal_comma: bool, unit: float) -> Moment:
    """A bare number counts in `unit` seconds."""
    text = str(value).strip()
    if ":" not in text:
        seconds = number(value, decimal_comma) * unit
        return Moment(seconds, seconds, "number")
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return Moment(_seconds(time), _seconds(time), "date with a zone" if time.tzinfo else "date")
    if not (found := _DATE.fullmatch(text)):
        raise ValueError("is neither seconds nor a date and time such as 2024-02-01 18:15:46.68")
    a, b, c, hour, minute = map(int, found.groups()[:5])
    if found[7]:
        hour = hour % 12 + 12 * (found[7].lower() == "pm")
    second = float((found[6] or "0").replace(",", "."))

    def reading(year: int, month: int, day: int) -> float | None:
        try:
            return _seconds(datetime(year + 2000 * (year < 100), month, day, hour, minute)) + second
        except ValueError:
            return None

    readings = (reading(a, b, c),) * 2 if a > 31 else (reading(c, b, a), reading(c, a, b))
    if readings == (None, None):
        raise ValueError("is not a date")
    return Moment(readings[0], readings[1])


def _seconds(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
