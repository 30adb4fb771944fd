"""Excel workbooks, read and written a row at a time."""

import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import chain, count, takewhile
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.writer.excel import ExcelWriter

from chairlift.errors import OptionError, brief
from chairlift.files.delimited import Record
from chairlift.files.number_formats import DIGITS, GENERAL
from chairlift.files.source import Source
from chairlift.files.table import Grid, Header, IsHeader, Reading, Row
from chairlift.files.values import Numeral, as_text
from chairlift.files.xlsx import MAX_COLUMNS, MAX_ROWS, Book, Cell, Merge, Tab

MAX_CELL = 32_767  # Excel's own
MAX_CELLS = 50_000_000  # with the blank ones before each row's last, and merged ones

_CUT = " [cut off]"
_DECIMAL = re.compile(rf"-?(?=.{{,{DIGITS + 1}}}\Z)\d+\.(\d+)")
_EMPTY = Cell(None)
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class Sheet:
    """The named sheet, or else the visible one that has the header."""

    def __init__(self, source: Source, is_header: IsHeader, wanted: str, reading: Reading) -> None:
        self._name, self._book, self._former = source.name, Book(source), reading.former
        self._merged: dict[Tab, list[Merge]] = {}
        titles, name = brief(", ".join(tab.title for tab in self._book.tabs)), reading.sheet
        tabs = [tab for tab in self._book.tabs if tab.visible]
        if name is not None:
            tabs = [tab for tab in self._book.tabs if tab.title.casefold() == name.casefold()]
            if not tabs:
                raise OptionError(f"{source.name} has no sheet {brief(name)}, only {titles}")
        found = self._headers(tabs, is_header)
        if not found:
            where = f"its sheet {brief(name)}" if name else f"one of its sheets, which are {titles}"
            raise OptionError(f"{source.name} needs {wanted} in {where}, with only titles above it")
        filled = [tab for tab, header in found.items() if self._has_rows(tab, header)]
        if not reading.former:  # a sheet that explains the columns has their names in its rows
            filled = [tab for tab in filled if not found[tab].follows_a_row] or filled
        if len(filled) > 1 and not reading.former:
            raise OptionError(
                f"{source.name} has {wanted} in {len(filled)} sheets, "
                f"{brief(', '.join(tab.title for tab in filled))}: keep one, or for the input "
                "choose one with --sheet"
            )
        self._tab = (filled or [*found])[0]
        self._header = found[self._tab]
        self._grid = Grid(source.name, self._header, None, MAX_COLUMNS, reading.former)
        self.title, self.names, self.columns = self._tab.title, self._grid.names, self._grid.columns

    def __iter__(self) -> Iterator[Row]:
        return self._grid.rows(self._records(self._tab, self._header.line))

    def _headers(self, tabs: list[Tab], is_header: IsHeader) -> dict[Tab, Header]:
        found: dict[Tab, Header] = {}
        for tab in tabs:
            try:
                header = Header.find(self._records(tab), is_header)
                if header and not header.is_data:
                    found[tab] = self._whole(header, tab)
            except OptionError:
                if not found:  # after that, it is only a sheet that the job does not use
                    raise
        return found

    def _whole(self, header: Header, tab: Tab) -> Header:
        """Names that are merged downwards make a header of several rows.

        A lower name counts where the one above it is blank, or heads several columns.
        """
        merges = [m for m in self._merges(tab) if m.top <= header.line <= m.bottom]
        shared = {at for merge in merges if len(merge.columns) > 1 for at in merge.columns}
        names = dict(enumerate(header.cells))
        first = min(at for at, name in names.items() if name)
        end = next(at for at in count(first) if not names.get(at) and at not in shared)
        tall = (m for m in merges if len(m.columns) == 1 and first <= m.columns.start < end)
        bottom = max([header.line, *(merge.bottom for merge in tall)])
        for record in takewhile(lambda record: record.line <= bottom, self._records(tab)):
            for at, name in enumerate(Header.names_in(record) if record.line > header.line else ()):
                if name and (at in shared or not names.get(at)):
                    names[at] = name
        cells = [names.get(at, "") for at in range(max(names) + 1)]
        return Header(bottom, cells, header.above)

    def _has_rows(self, tab: Tab, header: Header) -> bool:
        return any(record.line > header.line for record in self._records(tab))

    def _merges(self, tab: Tab) -> list[Merge]:
        if tab not in self._merged:
            self._merged[tab] = [] if self._former else self._book.merges(tab)
        return self._merged[tab]

    def _records(self, tab: Tab, header_end: int = MAX_ROWS) -> Iterator[Record]:
        """A merged cell is seen in all its places. In a header it names its first column too."""
        merges, total = self._merges(tab)[::-1], 0
        spreading: list[tuple[Merge, Cell]] = []
        for line, cells in self._book.rows(tab):
            while merges and merges[-1].top <= line:
                merge = merges.pop()
                corner = cells.get(merge.columns.start, _EMPTY) if merge.top == line else _EMPTY
                spreading.append((merge, corner))
            spreading = [(merge, corner) for merge, corner in spreading if merge.bottom >= line]
            total += max(cells, default=-1) + 1 + sum(len(merge.columns) for merge, _ in spreading)
            if total > MAX_CELLS:
                raise OptionError(f"{self._name} has more than {MAX_CELLS:,} cells")
            if not any(as_text(cell.stored).strip() for cell in cells.values()):
                continue
            seen = dict(cells)
            for merge, corner in spreading:
                if line <= header_end:
                    cells[merge.columns.start] = corner
                seen |= dict.fromkeys(merge.columns, corner)
            filled = (at for at, cell in cells.items() if cell.stored is not None)
            row = [cells.get(at, _EMPTY) for at in range(max(filled, default=-1) + 1)]
            yield Record(
                line,
                [*map(self._book.value, row)],
                shown=None if self._former else partial(self._shown, seen),
                formats=[cell.style.stored for cell in row],
            )

    def _shown(self, cells: dict[int, Cell], column: int) -> str:
        return self._book.shown(cells.get(column, _EMPTY))


def check_fit(rows: int, columns: int) -> None:
    if rows >= MAX_ROWS or columns > MAX_COLUMNS:
        raise OptionError(
            f"a sheet holds {MAX_ROWS - 1:,} rows of {MAX_COLUMNS:,} columns, and this one would "
            f"have {rows:,} of {columns:,}: write .csv or .parquet"
        )


def write_workbook(
    file: IO[bytes],
    columns: Sequence[str],
    rows: Iterable[Row],
    fail: Callable[[Row, Exception], None],
) -> None:
    """`fail` is told of a row that a sheet cannot hold whole, and may change its values."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    try:  # openpyxl keeps the rows in a temporary file
        for row in chain([Row(0, {column: column for column in columns})], rows):
            try:
                cells = [_cell(sheet, row, column) for column in columns]
            except Exception as error:
                fail(row, error)
                cells = [_salvaged(sheet, row, column) for column in columns]
            sheet.append(cells)
        sheet.close()
    except OSError as error:
        raise OptionError(
            f"a workbook is put together in {tempfile.gettempdir()}, which cannot be written "
            f"({error.strerror}). The answers are safe: make room there or set TMPDIR, and run "
            "the same command again"
        ) from None
    finally:
        if not sheet.closed:  # or it would print a traceback as it is collected
            with suppress(Exception):
                sheet.close()
    with ZipFile(file, "w", ZIP_DEFLATED) as archive:  # which `book.save` leaves open if it fails
        ExcelWriter(book, archive).write_data()


def _cell(sheet: Any, row: Row, column: str) -> Any:
    value = row.values.get(column)
    if value is None or value == "":
        return None
    if _is_native(value):
        cell = WriteOnlyCell(sheet, value)
    elif isinstance(value, Numeral) and (found := _DECIMAL.fullmatch(value)):
        cell = WriteOnlyCell(sheet, float(value))
        cell.number_format = f"0.{'0' * len(found[1])}"  # as JSON had 1.50
    else:
        if len(units := _units(value)) > 2 * MAX_CELL:
            raise ValueError(
                f"{brief(column)} is cut off at Excel's {MAX_CELL:,} characters: any other format "
                "keeps all of it"
            )
        cell = WriteOnlyCell(sheet, units.decode("utf-16-le"))
        cell.data_type = "s"  # never a formula or an error
    if (form := row.formats.get(column, GENERAL)) != GENERAL:
        cell.number_format = form
    return cell


def _salvaged(sheet: Any, row: Row, column: str) -> Any:
    with suppress(Exception):
        return _cell(sheet, row, column)
    with suppress(Exception):
        start = _units(row.values[column])[: 2 * (MAX_CELL - len(_CUT))]
        cell = WriteOnlyCell(sheet, start.decode("utf-16-le", "ignore") + _CUT)
        cell.data_type = "s"
        return cell
    return None


def _units(value: Any) -> bytes:
    """Its text as a sheet holds it, in the units that Excel counts."""
    text = _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(value))
    return text.encode("utf-16-le")


def _is_native(value: Any) -> bool:
    """Whether Excel has a type that holds it whole."""
    match value:
        case float():
            return math.isfinite(value)
        case int() | Decimal():
            return len(Decimal(value).as_tuple().digits) <= DIGITS
        case date() | time():
            return not getattr(value, "tzinfo", None) and getattr(value, "year", 1900) >= 1900
    return isinstance(value, timedelta)
