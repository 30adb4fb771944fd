"""A table's values, written as text or as JSON with nothing lost."""

import json
import math
from datetime import date, time
from decimal import Decimal
from typing import Any


class Numeral(str):
    """A number as a JSON file spelled it, where a float would spell it otherwise."""


class Formula(str):
    """A workbook's formula whose result was not saved."""


def read_numeral(text: str) -> float | Numeral:
    return number if repr(number := float(text)) == text else Numeral(text)


def as_text(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool() | int() | float() | list() | tuple() | dict():
            return as_json(value, ascii_only=False)
        case date() | time():
            return value.isoformat().replace("T", " ")
        case Decimal():
            return format(value, "f")
        case bytes():
            return value.decode(errors="backslashreplace")
    return str(value)


def as_json(value: Any, ascii_only: bool = True) -> str:
    match value:
        case Numeral() | Decimal():
            return as_text(value)
        case float() if math.isfinite(value):  # json.dumps is slow for a vector's many values
            return repr(float(value))
        case None | str() | int() | float():
            return json.dumps(value, ensure_ascii=ascii_only)
        case dict():
            pairs = (
                ": ".join(as_json(part, ascii_only) for part in pair) for pair in value.items()
            )
            return f"{{{', '.join(pairs)}}}"
        case list() | tuple():
            return f"[{', '.join(as_json(item, ascii_only) for item in value)}]"
    return json.dumps(as_text(value), ensure_ascii=ascii_only)
