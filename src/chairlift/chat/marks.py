"""While a conversation is text, each of its pictures is a *mark* in that text.

So a picture goes wherever text can, such as into a tool's result. Nobody can type a mark.
"""

import re
import secrets
from collections.abc import Iterable

_START = f"{secrets.randbelow(10**20):020}"  # digits outlast any filter of a template
_MARK = re.compile(rf"({_START}\d{{4}})")


def mark(number: int) -> str:
    return f"{_START}{number:04}"


def split_at_marks(text: str) -> list[str]:
    """Texts and marks in turn, with a text at each end."""
    return _MARK.split(text)


def join_parts(parts: Iterable[str], gap: str = "\n") -> str:
    """The gap goes only between two texts: models are trained with nothing beside a picture."""
    written: list[str] = []
    for part in parts:
        if written and not part.startswith(_START) and not written[-1][:-4].endswith(_START):
            written.append(gap)
        written.append(part)
    return "".join(written)
