"""A table from a file of any kind, known by its first bytes."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import NamedTuple, Protocol

from chairlift.errors import OptionError, brief
from chairlift.files.source import PARQUET, WORKBOOK, Source
from chairlift.files.table import IsHeader, Reading, Row, Table, columns_like
from chairlift.files.text import TextFile

_LIBRARIES = {WORKBOOK: ("Excel", "openpyxl"), PARQUET: ("Parquet", "pyarrow")}


class Rows(Protocol):
    names: list[str]  # of the columns, as the file has them
    columns: list[str]  # the same, with none blank and none twice

    def __iter__(self) -> Iterator[Row]: ...


class Opened(NamedTuple):
    rows: Rows
    separator: str | None = None
    encoding: str | None = None
    marked: bool = True  # whether a CSV made from it should start with a byte-order mark
    sheet: str | None = None


def require_library(kind: str) -> None:
    name, library = _LIBRARIES[kind]
    if not find_spec(library):
        raise OptionError(f"{name} files need the tables extra: pip install {library}")


def open_table(
    source: Source, is_header: IsHeader, wanted: str, reading: Reading = Reading()
) -> Opened:
    if reading.sheet is not None and source.kind != WORKBOOK:
        raise OptionError(f"--sheet is for Excel workbooks, and {source.name} is not one")
    if source.kind not in _LIBRARIES:
        file = TextFile(source, reading.encoding)
        table = Table(file, is_header, wanted, verbatim=True, reading=reading)
        return Opened(table, table.separator, file.encoding, file.encoding != "utf_8")
    require_library(source.kind)
    if source.kind == PARQUET:
        from chairlift.files.parquet import Parquet

        return Opened(Parquet(source, is_header, wanted), marked=False)
    from chairlift.files.workbook import Sheet

    found = Sheet(source, is_header, wanted, reading)
    return Opened(found, sheet=found.title)


def check_unambiguous(file: str, rows: Rows, used: Iterable[str]) -> None:
    """Two columns may share a name, unless it is one that is used."""
    for name in used:
        if len(columns_like(name, rows.names)) > 1:
            raise OptionError(f"{file} has two columns named {brief(name)}: rename one")
