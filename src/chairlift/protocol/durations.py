"""`keep_alive`: how long a model stays loaded after a request."""

import math
import re
from typing import Any

from chairlift.errors import RequestError, brief

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})", re.ASCII)
_DURATION = re.compile(rf"[+-]?(?:{_NUMBER}|(?:{_PART.pattern}){{1,9}})", re.ASCII)
_FOR_EVER = 1e9  # seconds, and any more


def keep_alive_seconds(value: Any) -> float | None:
    """From seconds, or a duration as Go writes it, such as 1h30m. A negative one is for ever."""
    if value is None or value == "":
        return None
    if type(value) in (int, float):
        seconds = value
    elif isinstance(value, str) and _DURATION.fullmatch(value):
        parts = _PART.findall(value) or [(value.lstrip("+-"), "s")]
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
        seconds = -seconds if value.startswith("-") else seconds
    else:
        raise RequestError(
            f'keep_alive must be seconds or a duration such as "5m", not {brief(value)}',
            param="keep_alive",
        )
    return float(seconds) if 0 <= seconds < _FOR_EVER else math.inf
