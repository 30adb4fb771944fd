"""How hard a model is asked to think, in the words that its template knows."""

import re
from collections.abc import Collection, Sequence
from typing import Literal, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORTS: tuple[str, ...] = get_args(Effort)


def efforts_in(template: str, variables: Collection[str]) -> tuple[str, ...]:
    """A template that reads the effort compares it with its levels, and may refuse any other."""
    if "reasoning_effort" not in variables:
        return ()
    named = tuple(level for level in _EFFORTS if re.search(f"['\"]{level}['\"]", template))
    return named if len(named) > 1 else ("low", "medium", "high")  # it passes the word on


def nearest(effort: Effort, levels: Sequence[str]) -> str:
    """The higher of two that are as near. A little thought is nearer to any than to none."""
    levels = [level for level in levels if level != "none" or effort == "none"]
    rank = _EFFORTS.index
    return min(reversed(levels), key=lambda level: abs(rank(level) - rank(effort)))
