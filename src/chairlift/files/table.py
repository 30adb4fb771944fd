"""Rows with named columns, from CSV, TSV or JSON lines. A bad row does not stop the reading."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from chairlift.errors import OptionError, brief
from chairlift.files.delimited import Record, records
from chairlift.files.json import parse_json
from chairlift.files.text import TextFile, flaw
from chairlift.files.values import as_text, read_numeral

log = logging.getLogger("chairlift")

IsHeader = Callable[[set[str]], bool]  # given a row's plain names

_WHOLE_LINE = "\x1f"  # the separator of a table with one column, whose commas are only text
_SEPARATORS = (_WHOLE_LINE, ",", "\t", ";", "|")
_TITLE_LINES = 20
_MOST_WARNINGS = 10


class Row(NamedTuple):
    line: int
    values: dict[str, Any]
    problem: str | None = None
    formats: Mapping[str, str] = {}  # of a workbook's numbers and dates, by column


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


class Header(NamedTuple):
    line: int
    cells: list[str]
    above: list[Record]

    @classmethod
    def find(cls, rows: Iterable[Record], is_header: IsHeader) -> "Header | None":
        """The first row that satisfies `is_header`, so a title is skipped."""
        top, found = list(islice(rows, _TITLE_LINES)), None
        for index, record in enumerate(top):
            cells = [as_text(cell).strip() for cell in record.cells]
            if is_header(set(map(plain, cells))):
                if _filled(cells) > 1:
                    return cls(record.line, cells, top[:index])
                found = found or cls(record.line, cells, top[:index])  # it may be a title
        return found

    @property
    def is_data(self) -> bool:
        """Full rows right up to it mean that it is only a row with the name in a cell."""
        full = [row.line for row in self.above if _filled(row.cells) >= _filled(self.cells) > 1]
        return len(full) == len(self.above) and full[-1:] == [self.line - 1]

    def columns(self, file: str) -> list[str]:
        if self.above:
            log.warning("%s: the header is taken to be line %d", file, self.line)
        width = max(i for i, name in enumerate(self.cells, 1) if name)
        return distinct(
            [name or f"column {i}" for i, name in enumerate(self.cells[:width], 1)], file
        )


def distinct(columns: list[str], file: str) -> list[str]:
    for name, count in Counter(map(str.casefold, columns)).items():
        if count > 1:
            raise OptionError(f"{file} has two columns named {brief(name)}: rename one")
    return columns


def as_row(record: Record, columns: Sequence[str], blank: Any) -> Row:
    problem, width = record.problem, len(columns)
    if _filled(record.cells[width:]):
        problem = f"it has {len(record.cells)} cells, and the header has {width}"
        if record.spanned:
            problem += f": a quote carries it on to line {record.line + len(record.spanned) - 1}"
    cells = [*record.cells, *[blank] * width]
    return Row(record.line, dict(zip(columns, cells, strict=False)), problem)


def _filled(cells: Sequence[Any]) -> int:
    return sum(bool(as_text(cell).strip()) for cell in cells if cell is not None)


class Table:
    """With `verbatim`, a JSON number that a float would change keeps its spelling."""

    def __init__(
        self, file: TextFile, is_header: IsHeader, wanted: str, verbatim: bool = False
    ) -> None:
        self._file = file
        self._numbers = read_numeral if verbatim else None
        self._warned: set[int] = set()
        self.columns: list[str] = []
        self.separator: str | None = None  # stays None for JSON lines
        if not (first := next((line.strip() for line in file.lines() if line.strip()), "")):
            raise OptionError(f"{file.name} is empty")
        if first in ("[", "{") or re.match(r'\[\s*{"', first):
            raise OptionError(f"{file.name} is one JSON document: write one object a line instead")
        if file.name.lower().endswith((".jsonl", ".ndjson")) or re.match(r'{\s*"', first):
            return
        found = {
            separator: header
            for separator in _SEPARATORS
            if (header := Header.find(records(file.lines(), separator), is_header))
        }
        self.separator = max(found, key=lambda each: _filled(found[each].cells), default="")
        if not found or (header := found[self.separator]).is_data:
            raise OptionError(f"{file.name} needs {wanted}, but it starts {brief(first)}")
        self._header_line, self.columns = header.line, header.columns(file.name)

    def __iter__(self) -> Iterator[Row]:
        return self._delimited(self.separator) if self.separator else self._objects()

    def _objects(self) -> Iterator[Row]:
        for number, line in enumerate(self._file.lines(), 1):
            if problem := flaw(line):
                yield Row(number, {}, problem)
            elif line.strip(" \t\n\x1a"):
                try:
                    value = parse_json(line, self._numbers)
                except ValueError as error:
                    yield Row(number, {}, f"it is not valid JSON: {error}")
                    continue
                is_object = isinstance(value, dict)
                yield (
                    Row(number, value) if is_object else Row(number, {}, "it is not a JSON object")
                )

    def _delimited(self, separator: str) -> Iterator[Row]:
        width = len(self.columns)
        for record in records(self._file.lines(), separator):
            if record.line <= self._header_line or (width > 1 and record.cells == self.columns):
                continue
            counts = {line.count(separator) + 1 for line in record.spanned if line.strip()}
            if width > 1 and counts == {width}:
                self._warn_of_merged_rows(record)
            yield as_row(record, self.columns, "")

    def _warn_of_merged_rows(self, record: Record) -> None:
        """Two stray quotes are valid CSV, so only the user can tell."""
        if record.line not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(record.line)
            log.warning(
                "%s: a quote on line %d joins the lines up to %d into one row, though each looks "
                "like a row of its own. If they are, remove that quote",
                self._file.name,
                record.line,
                record.line + len(record.spanned) - 1,
            )
