"""A prompt with columns in braces."""

import logging
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches

from chairlift.errors import OptionError, brief
from chairlift.files.table import Row, plain

log = logging.getLogger("chairlift")

_BRACES = re.compile(r"\{(\{[^{}\n]+\})\}|\{([^{}\n]+)\}")
_PUNCTUATION = re.compile(r"[\"':]")
_CODE = re.compile(r"^\s*'|[\":]")  # as in an example of JSON or Python


class Template:
    """Words in braces name a column. Other braces name one only if the table has it, as it may
    have `{Q2: fault}`, and are otherwise text, as is `{"a": 1}`.
    """

    def __init__(self, prompt: str) -> None:
        self._prompt = prompt
        names = dict.fromkeys(name for _, name in _BRACES.findall(prompt) if name)
        self.columns = [name for name in names if _is_words(name)]
        self._doubtful = [name for name in names if not _is_words(name)]
        self._spellings: set[str] = set()  # of the table's columns
        if not names:
            raise _no_column()

    @property
    def wanted(self) -> str:
        return f"a column for each of {', '.join(self.columns or self._doubtful)}"

    def is_header(self, names: set[str]) -> bool:
        if self.columns:
            return names.issuperset(map(plain, self.columns))
        return not names.isdisjoint(map(plain, self._doubtful))

    def bind(self, file: str, columns: Collection[str], strict: bool = True) -> None:
        """Settles which braces are columns. A job of version 1 or 2 is not `strict`."""
        self._spellings, plains = set(map(_spelling, columns)), set(map(plain, columns))
        lacking = [name for name in self.columns if plain(name) not in plains]
        punctuated = [each for each in self._spellings if _PUNCTUATION.search(each)]
        for name in self._doubtful:
            is_prose = bool(plain(name)) and not _CODE.search(name)
            if _spelling(name) in self._spellings or (is_prose and plain(name) in plains):
                if not strict:
                    log.warning(
                        "this job was begun with {%s} as text, and keeps it so: --overwrite starts "
                        "again with that column's cells",
                        name,
                    )
                    continue
                self.columns.append(name)
            elif strict and (is_prose or get_close_matches(_spelling(name), punctuated, 1, 0.8)):
                lacking.append(name)
        if lacking:
            raise OptionError(
                f"{file} needs a column for each of {', '.join(lacking)}, but has "
                f"{brief(', '.join(columns))}"
            )
        if not self.columns:
            raise _no_column()

    def fill(self, row: Row) -> str:
        """Raises a ValueError that says what the row lacks."""
        cells = {name: row.text(name) for name in self.columns}
        if not any(cells.values()):
            raise ValueError(f"it has nothing in {' or '.join(cells)}")
        return self._filled(cells)

    def fill_all(self, text: str) -> str:
        return self._filled(dict.fromkeys(self.columns, text))

    def _filled(self, cells: Mapping[str, str]) -> str:
        def filling(found: re.Match[str]) -> str:
            if not found[1]:
                return cells.get(found[2], found[0])
            name = found[1][1:-1]  # doubled braces give single ones, if those could be a column
            could_be_one = not _CODE.search(name) or _spelling(name) in self._spellings
            return found[1] if could_be_one else found[0]

        return _BRACES.sub(filling, self._prompt)


def _is_words(name: str) -> bool:
    return bool(re.search(r"\w", name)) and not _PUNCTUATION.search(name)


def _spelling(name: str) -> str:
    return "".join(name.casefold().split())


def _no_column() -> OptionError:
    return OptionError("--prompt must name a column in braces, as in 'Classify: {text}'")
