"""Which cells of a CSV a spreadsheet would run as formulas."""

import re

_OPENING = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # and their full-width forms
_CURRENCY = r"[$\xa2-\xa5\u20a0-\u20c0]"
_HARMLESS = re.compile(
    rf"""
      [+-] \ ? {_CURRENCY}? \ ? [.,]? \d [\d.,'\u2019\ \xa0\u202f]*+  # a number in any spelling,
        (e [+-]? \d+)? \ ? (% | ‰ | {_CURRENCY} | °? [^\W\d_]+ \.? | °)?  # and perhaps its unit
    | [+-] (inf | infinity)
    | \+ \d+ \ [\d(] [\d\ ()./-]*  # a phone number. With no space, +1-555-0100 is a sum
    | [=+\-\ ]+ | @
    | @ \w [^(|\[\\=]*  # a mention, which calls no function, program or other file
    """,
    re.VERBOSE | re.IGNORECASE,
)
_FORMER_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


def is_formula(text: str) -> bool:
    return bool(_OPENING.match(text)) and not _HARMLESS.fullmatch(text.strip())


def was_formula(text: str) -> bool:
    """By the wider rule of jobs of version 1 and 2, so that a column is escaped in one way."""
    opens_one = bool(_OPENING.match(text)) or text.startswith(("\t", "\r"))
    return opens_one and not _FORMER_NUMBER.fullmatch(text)
