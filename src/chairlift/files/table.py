"""Rows with named columns, from CSV, TSV or JSON lines. A bad row does not stop the reading."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from chairlift.errors import OptionError, brief
from chairlift.files.json import parse_json
from chairlift.files.text import MAX_LINE, TextFile, flaw

log = logging.getLogger("chairlift")

_WHOLE_LINE = "\x1f"  # the separator of a table with one column, whose commas are only text
_SEPARATORS = (_WHOLE_LINE, ",", "\t", ";", "|")
_TITLE_LINES = 20


class Row(NamedTuple):
    line: int
    values: dict[str, Any]
    problem: str | None = None


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class Table:
    """The header is the first row whose plain names satisfy `is_header`, so a title is skipped."""

    def __init__(self, file: TextFile, is_header: Callable[[set[str]], bool], wanted: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        self._file = file
        self.columns: list[str] = []
        self.separator: str | None = None  # stays None for JSON lines
        top = list(islice((line for line in file.lines() if line.strip()), _TITLE_LINES))
        if not top:
            raise OptionError(f"{file.name} is empty")
        if top[0].strip() in ("[", "{") or re.match(r'\s*\[\s*{"', top[0]):
            raise OptionError(f"{file.name} is one JSON document: write one object a line instead")
        if file.name.lower().endswith((".jsonl", ".ndjson")) or re.match(r'\s*{\s*"', top[0]):
            return
        self._header_line, above = 0, []
        for separator in _SEPARATORS:
            records = list(islice(self._records(separator), _TITLE_LINES))
            for index, (line, cells, _) in enumerate(records):
                if is_header(set(map(plain, cells))):
                    if _filled(cells) > _filled(self.columns):
                        self.columns, above = [cell.strip() for cell in cells], records[:index]
                        self.separator, self._header_line = separator, line
                    if _filled(cells) > 1:  # a lone word may be a title that repeats a column
                        break
        # Full rows right up to it mean that this is only a row of data with the name in a cell.
        full = [line for line, cells, _ in above if _filled(cells) >= _filled(self.columns) > 1]
        if above and len(full) == len(above) and full[-1] == self._header_line - 1:
            self.columns = []
        elif above:
            log.warning("%s: the header is taken to be line %d", file.name, self._header_line)
        if not self.columns:
            raise OptionError(f"{file.name} needs {wanted}, but it starts {brief(top[0].strip())}")
        while not self.columns[-1]:
            self.columns.pop()
        self.columns = [name or f"column {i + 1}" for i, name in enumerate(self.columns)]
        name, count = Counter(map(str.casefold, self.columns)).most_common(1)[0]
        if count > 1:
            raise OptionError(f"{file.name} has two columns named {brief(name)}: rename one")

    def __iter__(self) -> Iterator[Row]:
        return self._delimited(self.separator) if self.separator else self._objects()

    def _objects(self) -> Iterator[Row]:
        for number, line in enumerate(self._file.lines(), 1):
            if problem := flaw(line):
                yield Row(number, {}, problem)
            elif line.strip(" \t\n\x1a"):
                try:
                    value = parse_json(line)
                except ValueError as error:
                    yield Row(number, {}, f"it is not valid JSON: {error}")
                    continue
                is_object = isinstance(value, dict)
                yield (
                    Row(number, value) if is_object else Row(number, {}, "it is not a JSON object")
                )

    def _delimited(self, separator: str) -> Iterator[Row]:
        width = len(self.columns)
        for line, cells, problem in self._records(separator):
            if line <= self._header_line or (width > 1 and cells == self.columns):
                continue
            if any(cell.strip() for cell in cells[width:]):
                problem = f"it has {len(cells)} cells, and the header has {width}"
            values = dict(zip(self.columns, [*cells, *[""] * width], strict=False))
            yield Row(line, values, problem)

    def _records(self, separator: str) -> Iterator[tuple[int, list[str], str | None]]:
        """After a stray quote it resumes at the next line, not wherever the next quote is."""
        source = enumerate(self._file.lines(), 1)
        again: deque[tuple[int, str]] = deque()
        taken: list[tuple[int, str]] = []

        def feed() -> Iterator[str]:
            while numbered := again.popleft() if again else next(source, None):
                taken.append(numbered)
                yield numbered[1]

        while True:
            taken.clear()
            try:
                cells = next(
                    csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True),
                    None,
                )
            except csv.Error:
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
                cells = taken[0][1].rstrip("\n").split(separator)  # as in: "Best" phone ever
                if any(cell.count('"') % 2 for cell in cells):
                    yield taken[0][0], [], "a quote is not closed"
                    continue
            if cells is None:
                return
            if any(cell.strip(" \t\x1a") for cell in cells):
                yield (
                    taken[0][0],
                    cells,
                    next(filter(None, (flaw(text) for _, text in taken)), None),
                )
