"""Rows with named columns, from CSV, TSV or JSON lines. A bad row does not stop the reading."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple
from unicodedata import normalize

from chairlift.errors import OptionError, brief
from chairlift.files.delimited import DOUBLED, WHOLE_LINE, Record, quote_of, records
from chairlift.files.json import parse_json
from chairlift.files.text import TextFile, flaw
from chairlift.files.values import Formula, as_text, read_numeral

log = logging.getLogger("chairlift")

IsHeader = Callable[[set[str]], bool]  # given a row's plain names

_SEPARATORS = (WHOLE_LINE, ",", "\t", ";", "|")
_TITLE_LINES = 20
_NAMED_LINES = 10
_PROSE = re.compile(r",\s*$|\d,\d{3}\b")
_FENCE = re.compile(r"\s*(```+|~~~+) ?\w*\s*")  # around a block of code in Markdown


class Reading(NamedTuple):
    """What is known of a file, beyond what it says itself."""

    encoding: str | None = None
    sheet: str | None = None
    multiline: bool = False  # a quoted cell is one cell, even if its lines look like rows
    former: bool = False  # rows and columns are those that a job of version 1 or 2 found


class Row(NamedTuple):
    line: int
    values: dict[str, Any]  # as they are stored
    problem: str | None = None
    formats: Mapping[str, str] = {}  # of a workbook's cells, by column
    shown: Callable[[str], str] | None = None  # of a column, where it may differ from its value

    def text(self, name: str) -> str:
        """What a person sees in a column. Raises a ValueError that says why there is nothing."""
        keys = [name] if name in self.values else columns_like(name, self.values)
        if len(keys) != 1:
            raise ValueError(f"it has {'several columns like' if keys else 'no'} {name}")
        if isinstance(value := self.values[keys[0]], Formula):
            raise ValueError(
                f"its {name} is the formula {brief(str(value))}, whose result was not saved: "
                "open the workbook in a spreadsheet, save it, and start again with --overwrite"
            )
        return (self.shown(keys[0]) if self.shown else as_text(value)).strip()


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize("NFC", name).casefold())


def columns_like(name: str, columns: Collection[str]) -> list[str]:
    """Those that are spelled most nearly so."""
    for spelling in (str, str.casefold, plain):
        wanted = spelling(name)
        if found := [column for column in columns if spelling(column) == wanted]:
            return found
    return []


def distinct(names: Iterable[str]) -> Iterator[str]:
    """A name that comes again gets a number, as in `Other (2)`."""
    seen: dict[str, int] = {}
    for name in names:
        unique = name
        while unique in seen:
            seen[name] += 1
            unique = f"{name} ({seen[name]})"
        seen[unique] = 1
        yield unique


def is_fence(line: str) -> bool:
    return bool(_FENCE.fullmatch(line))


class Header(NamedTuple):
    line: int
    cells: list[str]
    above: list[Record]
    by_one_name: bool = False  # whether a single cell makes it the header

    @classmethod
    def find(cls, rows: Iterable[Record], is_header: IsHeader) -> "Header | None":
        """The first row that satisfies `is_header`, so a title is skipped."""
        top, found = list(islice(rows, _TITLE_LINES)), None
        for index, record in enumerate(top):
            cells = cls.names_in(record)
            if is_header(set(map(plain, cells))):
                by_one_name = any(is_header({plain(cell)}) for cell in cells)
                header = cls(record.line, cells, top[:index], by_one_name)
                if _filled(cells) > 1:
                    return header
                found = found or header  # it may be a title
        return found

    @staticmethod
    def names_in(record: Record) -> list[str]:
        return [
            record.shown(at) if record.shown and not isinstance(cell, str | None) else _name(cell)
            for at, cell in enumerate(record.cells)
        ]

    @property
    def is_data(self) -> bool:
        """Rows right up to it, of which the first is full, mean that it is only one of them."""
        if not (self.by_one_name and self.follows_a_row):
            return False
        filled = [_filled(row.cells) for row in self.above]
        return min(filled) > 1 and filled[0] >= _filled(self.cells) > 1

    @property
    def follows_a_row(self) -> bool:
        return any(row.line == self.line - 1 and _filled(row.cells) > 1 for row in self.above)


class Grid:
    """The rows under a header. Up to `widest`, a cell with no name above it gets a column too."""

    def __init__(self, file: str, header: Header, blank: Any, widest: int, former: bool) -> None:
        if any(not _is_fence(record) for record in header.above):
            log.info("%s: the header is taken to be line %d", file, header.line)
        width = max((at for at, name in enumerate(header.cells, 1) if name), default=1)
        self._file, self._header, self._blank = file, header, blank
        self._is_fenced = any(map(_is_fence, header.above)) and not former
        names = [*header.cells[:width], *[""] * (0 if former else widest - width)]
        self._columns = [*distinct(name or f"column {at}" for at, name in enumerate(names, 1))]
        self._places = {column: at for at, column in enumerate(self._columns)}
        self._has_reported = False
        self.names, self.columns = names[:width], self._columns[:width]
        self._has_several_names = _filled(self.names) > 1

    def rows(self, found: Iterable[Record]) -> Iterator[Row]:
        has_ended, repeats, named = False, 0, []
        for record in found:
            if record.line <= self._header.line:
                continue
            if self._is_fenced and _is_fence(record):
                has_ended = not has_ended
            elif has_ended:
                yield self._row(record._replace(problem="it is after the ``` that ends the table"))
            elif self._is_header(record):  # as in files that were joined
                repeats += 1
                named += [str(record.line)] if repeats <= _NAMED_LINES else []
            else:
                yield self._row(record)
        if repeats and not self._has_reported:
            self._has_reported = True
            lines = f"{repeats:,} in all: line {', '.join(named)}"
            log.warning("%s: a line that repeats the header is not a row (%s)", self._file, lines)

    def _is_header(self, record: Record) -> bool:
        if (
            not self._has_several_names
            or _name(record.cells[0] if record.cells else "") != self.names[0]
        ):
            return False
        return [*filter(None, Header.names_in(record))] == [*filter(None, self.names)]

    def _row(self, record: Record) -> Row:
        cells, problem, width = record.cells, record.problem, len(self.columns)
        if _filled(cells[width:]):
            if len(cells) <= len(self._columns):
                width = max(at for at, cell in enumerate(cells, 1) if _filled([cell]))
            elif not problem:
                problem = f"it has {len(cells)} cells, and the header has {width}"
                if record.spanned:
                    last = record.line + len(record.spanned) - 1
                    problem += f": a quote carries it on to line {last}"
        values = dict(zip(self._columns[:width], [*cells, *[self._blank] * width], strict=False))
        formats = dict(zip(self._columns, record.formats, strict=False))
        shown = record.shown
        if not shown:
            return Row(record.line, values, problem, formats)
        return Row(record.line, values, problem, formats, lambda name: shown(self._places[name]))


def _name(cell: Any) -> str:
    return _one_newline(as_text(cell)).strip()


def _one_newline(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_fence(record: Record) -> bool:
    return _filled(record.cells) == 1 and is_fence(as_text(record.cells[0]))


def _filled(cells: Sequence[Any]) -> int:
    return sum(bool(as_text(cell).strip()) for cell in cells if cell is not None)


class Table:
    """With `verbatim`, a JSON number that a float would change keeps its spelling."""

    def __init__(
        self,
        file: TextFile,
        is_header: IsHeader,
        wanted: str,
        verbatim: bool = False,
        reading: Reading = Reading(),
    ) -> None:
        self._file, self._reading = file, reading
        self._numbers = read_numeral if verbatim else None
        self.names: list[str] = []
        self.columns: list[str] = []
        self.separator: str | None = None  # stays None for JSON lines
        filled = (line.strip() for line in file.lines() if line.strip() and not is_fence(line))
        if not (first := next(filled, "")):
            raise OptionError(f"{file.name} is empty")
        filled.close()
        if first in ("[", "{") or re.match(r'\[\s*{"', first):
            raise OptionError(f"{file.name} is one JSON document: write one object a line instead")
        if file.name.lower().endswith((".jsonl", ".ndjson")) or re.match(r'{\s*"', first):
            return
        found = {
            separator: header
            for separator in _SEPARATORS
            if (header := Header.find(records(file.lines(), separator), is_header))
        }
        self.separator = max(found, key=lambda each: _fit(file, each, found[each]), default="")
        if not found:
            raise OptionError(f"{file.name} needs {wanted}, but it starts {brief(first)}")
        if (header := found[self.separator]).is_data:
            raise OptionError(
                f"{file.name} needs {wanted}, but it starts {brief(first)}: if line {header.line} "
                "is the header, delete the lines above it"
            )
        self._quote = DOUBLED if reading.former else quote_of(file.lines, self.separator)
        self._grid = Grid(file.name, header, "", len(header.cells), reading.former)
        self.names, self.columns = self._grid.names, self._grid.columns

    def __iter__(self) -> Iterator[Row]:
        return self._grid.rows(self._records(self.separator)) if self.separator else self._objects()

    def _objects(self) -> Iterator[Row]:
        for number, line in enumerate(self._file.lines(), 1):
            if problem := flaw(line):
                yield Row(number, {}, problem)
            elif line.strip(" \t\n\x1a") and (self._reading.former or not is_fence(line)):
                try:
                    value = parse_json(line, self._numbers)
                except ValueError as error:
                    yield Row(number, {}, f"it is not valid JSON: {error}")
                    continue
                is_object = isinstance(value, dict)
                yield (
                    Row(number, value) if is_object else Row(number, {}, "it is not a JSON object")
                )

    def _records(self, separator: str) -> Iterator[Record]:
        may_join = self._reading.multiline or self._reading.former or len(self.columns) == 1
        for record in records(self._file.lines(newline=""), separator, self._quote):
            if separator == "|" and not self._reading.former and _is_rule(record):
                continue
            if not record.spanned:
                yield record
            elif may_join or not (rows := _as_rows(record, separator, len(self.columns))):
                yield record._replace(shown=partial(_shown, record.cells))
            else:
                problem = (
                    f"quotes join lines {rows[0].line} to {rows[-1].line}, though each looks like "
                    "a row: remove the quotes, or if they are one row, run again with "
                    "--multiline --retry-failed"
                )
                yield from (row._replace(problem=problem) for row in rows)


def _fit(file: TextFile, separator: str, header: Header) -> tuple[bool, bool, int, int]:
    """Greater is likelier. With a wrong separator, a row that has the name can be a header."""
    top = islice(records(file.lines(), separator), 2 * _TITLE_LINES)
    widths = [len(record.cells) for record in top if record.line > header.line]
    is_followed = 2 * widths.count(len(header.cells)) > len(widths) or header.line == 1
    return is_followed, _filled(header.cells) > 1, -header.line, _filled(header.cells)


def _is_rule(record: Record) -> bool:
    """The line under a Markdown table's header."""
    return all(re.fullmatch(r"\s*(:?--+:?)?\s*", cell) for cell in record.cells)


def _shown(cells: Sequence[str], at: int) -> str:
    return _one_newline(cells[at]) if at < len(cells) else ""


def _lines_of(record: Record) -> Iterator[str]:
    return (line for cell in record.cells if "\n" in cell for line in cell.splitlines())


def _as_rows(record: Record, separator: str, width: int) -> list[Record]:
    """Its lines, if each looks like a row. Two stray quotes are valid CSV, and join rows."""
    rows = [
        Record(number, line.rstrip("\r\n").split(separator))
        for number, line in zip(count(record.line), record.spanned)
        if line.strip()
    ]
    if len(record.cells) > width or any(len(row.cells) != width for row in rows):
        return []
    # In prose a space follows a comma, and words do not line up under numbers.
    spaced = {any(cell.startswith(" ") for cell in row.cells[1:]) for row in rows}
    if len(rows) == 1 or (separator in ",;" and len(spaced) > 1):
        return []
    first = [row.cells[0].strip() for row in rows]
    # Nor do rows have blank lines between them, or a comma as in "Hi team," and "1,200".
    is_prose = len(rows) < len(record.spanned) or any(map(_PROSE.search, _lines_of(record)))
    if is_prose and not all(map(str.isdigit, first)):
        return []
    is_quoted = "\n" in _one_newline(record.cells[0])
    return rows if is_quoted or len({cell.isdigit() for cell in first if cell}) < 2 else []
