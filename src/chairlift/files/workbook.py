"""Excel workbooks, read and written a row at a time."""

import logging
import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles.numbers import is_datetime

from chairlift.errors import OptionError, brief
from chairlift.files.delimited import Record
from chairlift.files.source import Source
from chairlift.files.table import Header, IsHeader, Row, as_row
from chairlift.files.values import as_text

log = logging.getLogger("chairlift")

MAX_ROWS = 1_048_576  # these three are Excel's own
MAX_COLUMNS = 16_384
MAX_CELL = 32_767
MAX_CELLS = 50_000_000  # with the blank ones before each row's last
MAX_SHEET_BYTES = 2**30  # unpacked. A sheet is streamed, and the other parts are held in memory
MAX_STRINGS_BYTES = 2**28
MAX_PART_BYTES = 2**24
MAX_RATIO = 200  # of a large part's size to its packed size. Real ones reach about 30

_DIGITS = 15  # all that Excel keeps of a number
_CUT = " [cut off]"
# Excel writes what XML cannot hold as _x000D_, and so has to escape text that looks like that.
_ESCAPED = re.compile(r"_x(00[01][0-9A-F]|D[89A-F][0-9A-F]{2}|FFF[EF]|005F)_")
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class Sheet:
    """The named sheet, or else the first visible one that has the header."""

    def __init__(self, source: Source, is_header: IsHeader, wanted: str, name: str | None) -> None:
        self._name = source.name
        with self._reading():
            self._check_sizes(source.raw)
            book = openpyxl.load_workbook(
                source.raw, read_only=True, data_only=True, keep_links=False
            )
        titles = brief(", ".join(sheet.title for sheet in book.worksheets))
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if name is not None:
            sheets = [each for each in book.worksheets if each.title.casefold() == name.casefold()]
            if not sheets:
                raise OptionError(f"{source.name} has no sheet {brief(name)}, only {titles}")
        for self._sheet in sheets:
            self._sheet.reset_dimensions()  # many programs state them wrongly
            header = Header.find((record for record, _ in self._records()), is_header)
            if header and not header.is_data:
                break
        else:
            where = f"its sheet {brief(name)}" if name else f"one of its sheets, which are {titles}"
            raise OptionError(f"{source.name} needs {wanted} in {where}")
        self.title: str = self._sheet.title
        if len(sheets) > 1:
            log.warning("%s: the sheet is taken to be %s", source.name, brief(self.title))
        self._header_line, self.columns = header.line, header.columns(source.name)

    def __iter__(self) -> Iterator[Row]:
        for record, formats in self._records():
            if record.line > self._header_line:
                named = zip(self.columns, formats, strict=False)
                own = {column: form for column, form in named if form not in (None, "General")}
                yield as_row(record, self.columns, None)._replace(formats=own)

    def _records(self) -> Iterator[tuple[Record, list[str]]]:
        numbered, count = enumerate(self._sheet.iter_rows(), 1), 0
        rows = ((line, cells) for line, cells in numbered if cells or line > MAX_ROWS)
        while True:
            with self._reading():
                line, cells = next(rows, (0, None))
                if cells is None:
                    return
                if line > MAX_ROWS:
                    raise OptionError(f"{self._name} has more than {MAX_ROWS:,} rows")
                if (count := count + len(cells)) > MAX_CELLS:
                    raise OptionError(f"{self._name} has more than {MAX_CELLS:,} cells")
                filled = [end for end, cell in enumerate(cells, 1) if cell.value is not None]
                cells = cells[: max(filled, default=0)]
                values, formats = [*map(_value, cells)], [cell.number_format for cell in cells]
            if any(as_text(value).strip() for value in values):
                yield Record(line, values), formats

    def _check_sizes(self, file: IO[bytes]) -> None:
        """From the directory alone: the zip reader never gives more than that states."""
        for part in zipfile.ZipFile(file).infolist():
            name, size = part.filename.lower(), part.file_size
            limit = MAX_STRINGS_BYTES if "sharedstrings" in name else MAX_PART_BYTES
            if name.startswith(("xl/worksheets/", "xl/media/", "xl/pivotcache/", "xl/calcchain")):
                limit = MAX_SHEET_BYTES
            limit = min(limit, max(MAX_RATIO * part.compress_size, MAX_PART_BYTES))
            if size > limit:
                raise OptionError(
                    f"{self._name} is too large: its part {brief(part.filename)} unpacks to "
                    f"{size:,} bytes, and the limit is {limit:,}. Save the sheet as CSV"
                )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions, not values
                yield
        except OptionError:
            raise
        except Exception as error:  # the library raises whatever a damaged part leads to
            raise OptionError(
                f"{self._name} is damaged, or is not an .xlsx workbook: {brief(str(error))}"
            ) from None


def _value(cell: Any) -> Any:
    value, form = cell.value, cell.number_format
    if isinstance(value, str):
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
    if type(value) is int and value >= 0 and re.fullmatch("00+", form):  # a code, such as 00123
        return str(value).zfill(len(form))
    if isinstance(value, datetime) and value.time() == time() and is_datetime(form) == "date":
        return value.date()
    return value


def check_fit(rows: int, columns: int) -> None:
    if rows >= MAX_ROWS or columns > MAX_COLUMNS:
        raise OptionError(
            f"a sheet holds {MAX_ROWS - 1:,} rows of {MAX_COLUMNS:,} columns, and this one would "
            f"have {rows:,} of {columns:,}: write .csv or .parquet"
        )


def write_workbook(file: IO[bytes], columns: Sequence[str], rows: Iterable[Row]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    for row in chain([Row(0, {column: column for column in columns})], rows):
        sheet.append([_cell(sheet, row, column) for column in columns])
    book.save(file)


def _cell(sheet: Any, row: Row, column: str) -> Any:
    value = row.values.get(column)
    if value is None or value == "":
        return None
    if _is_native(value):
        cell = WriteOnlyCell(sheet, value)
        cell.number_format = row.formats.get(column, cell.number_format)
        return cell
    text = _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(value))
    if len(units := text.encode("utf-16-le")) > 2 * MAX_CELL:
        text = units[: 2 * (MAX_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
        log.warning(
            "line %d: %s is cut off at Excel's %s characters: any other format keeps all of it",
            row.line,
            brief(column),
            f"{MAX_CELL:,}",
        )
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # never a formula or an error
    return cell


def _is_native(value: Any) -> bool:
    """Whether Excel has a type that holds it whole."""
    match value:
        case float():
            return math.isfinite(value)
        case int() | Decimal():
            return len(Decimal(value).as_tuple().digits) <= _DIGITS
        case date() | time():
            return not getattr(value, "tzinfo", None) and getattr(value, "year", 1900) >= 1900
    return isinstance(value, timedelta)
