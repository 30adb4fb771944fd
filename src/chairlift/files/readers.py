"""A table from a file of any kind, known by its first bytes."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple, Protocol

from chairlift.errors import OptionError
from chairlift.files.source import PARQUET, WORKBOOK, Source
from chairlift.files.table import IsHeader, Row, Table
from chairlift.files.text import TextFile

_LIBRARIES = {WORKBOOK: ("Excel", "openpyxl"), PARQUET: ("Parquet", "pyarrow")}


class Rows(Protocol):
    columns: list[str]

    def __iter__(self) -> Iterator[Row]: ...


class Opened(NamedTuple):
    rows: Rows
    separator: str | None = None
    marked: bool = True  # whether a CSV made from it should start with a byte-order mark
    sheet: str | None = None


def require_library(kind: str) -> None:
    name, library = _LIBRARIES[kind]
    if not find_spec(library):
        raise OptionError(f"{name} files need the tables extra: pip install {library}")


def open_table(
    source: Source,
    is_header: IsHeader,
    wanted: str,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Opened:
    if sheet is not None and source.kind != WORKBOOK:
        raise OptionError(f"--sheet is for Excel workbooks, and {source.name} is not one")
    if source.kind not in _LIBRARIES:
        file = TextFile(source, encoding)
        table = Table(file, is_header, wanted, verbatim=True)
        return Opened(table, table.separator, file.encoding != "utf_8")
    if encoding:
        raise OptionError(f"--encoding is for text files, and {source.name} is {source.kind}")
    require_library(source.kind)
    if source.kind == PARQUET:
        from chairlift.files.parquet import Parquet

        return Opened(Parquet(source, is_header, wanted), marked=False)
    from chairlift.files.workbook import Sheet

    found = Sheet(source, is_header, wanted, sheet)
    return Opened(found, sheet=found.title)
