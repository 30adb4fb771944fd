"""A terminal for a text, turned into one for that text as it stands between JSON's quotes."""

import json
import re
from collections import defaultdict

from chairlift.grammar.json_schema import lexer
from chairlift.grammar.json_schema.scalars import literal
from chairlift.memo import client_cache

_ESCAPED = ['"', "\\", *map(chr, range(0x20))]
_PART = re.compile(r'("(?:[^"\\]|\\.)*")|\(\?s:([^()]*)\)')  # a literal, or one letter


def escaped(terminal: str) -> str:
    """llguidance does this for a plain pattern, but not for one with `&` or `~`."""
    return _PART.sub(
        lambda part: literal(_inside(json.loads(part[1]))) if part[1] else _letter(part[2]),
        terminal,
    )


def _inside(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@client_cache(maxsize=1024)
def _letter(letters: str) -> str:
    letters = r"[\x00-\x{10ffff}]" if letters == "." else letters
    endings: dict[str, str] = defaultdict(str)  # by what comes before an escape's last character
    for letter in _ESCAPED:
        if lexer.matches(f"/{letters}/", letter):
            endings[_inside(letter)[1:-1]] += rf"\x{ord(_inside(letter)[-1]):02x}"
    ways = [rf"[{letters}&&[^\x00-\x1f\x22\x5c]]"]
    ways += [rf"\x5c{start}[{last}]" for start, last in endings.items()]
    return f"(?:{'|'.join(ways)})"
