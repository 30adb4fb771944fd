"""Parquet files, read and written a batch of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from itertools import groupby, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from chairlift.errors import OptionError, brief
from chairlift.files.source import Source
from chairlift.files.table import IsHeader, Row, distinct, plain
from chairlift.files.values import as_text

MAX_ROWS = 100_000_000
MAX_GROUP_BYTES = 2**31  # unpacked

_READ_ROWS = 256
_GROUP_ROWS = 4096
_LONG = "long"
_UNREPRESENTABLE = (ValueError, OverflowError)  # Python has no nanoseconds, and no year past 9999
_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    date: pa.date32(),
    datetime: pa.timestamp("us"),
    time: pa.time64("us"),
    timedelta: pa.duration("us"),
}


class Parquet:
    """A row's line is its number, from 1."""

    def __init__(self, source: Source, is_header: IsHeader, wanted: str) -> None:
        self._name = source.name
        with self._reading():
            self._file = pq.ParquetFile(source.raw, buffer_size=2**20, pre_buffer=False)
            self.schema, about = self._file.schema_arrow, self._file.metadata
            sizes = [about.row_group(i).total_byte_size for i in range(about.num_row_groups)]
        if about.num_rows > MAX_ROWS:
            raise OptionError(f"{source.name} has more than {MAX_ROWS:,} rows: split it")
        if max(sizes, default=0) > MAX_GROUP_BYTES:
            raise OptionError(
                f"{source.name} has a row group of {max(sizes):,} bytes, and the limit is "
                f"{MAX_GROUP_BYTES:,}: write it with smaller ones"
            )
        self.names, self.columns = self.schema.names, [*distinct(self.schema.names)]
        if not is_header(set(map(plain, self.columns))):
            names = brief(", ".join(self.columns))
            raise OptionError(f"{source.name} needs {wanted}, but has {names}")

    def __iter__(self) -> Iterator[Row]:
        line = 0
        for batch in self.batches():
            with self._reading():
                columns = [*map(_values, batch.columns)]
            for cells in zip(*columns, strict=True):
                yield Row(line := line + 1, dict(zip(self.columns, cells, strict=True)))

    def batches(self) -> Iterator[Any]:
        with self._reading():
            yield from self._file.iter_batches(_READ_ROWS, use_threads=False)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise OptionError(f"{self._name} is damaged: {brief(str(error))}") from None


def _values(column: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # or 0.1 would become 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    try:
        return column.to_pylist()
    except _UNREPRESENTABLE:
        return [*map(_value, column)]


def _value(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except _UNREPRESENTABLE as error:
        if isinstance(scalar, pa.ListScalar):
            return _values(scalar.values)
        if isinstance(scalar, pa.StructScalar):
            names = distinct(field.name for field in scalar.type)
            return {name: _value(scalar[at]) for at, name in enumerate(names)}
        if isinstance(scalar, pa.DictionaryScalar | pa.ExtensionScalar):
            return _value(scalar.value)
        if isinstance(error, UnicodeDecodeError):
            return scalar.as_buffer().to_pybytes()
        if isinstance(scalar, pa.DurationScalar):
            return f"{scalar.value} {scalar.type.unit}"
        return scalar.cast(pa.string()).as_py()


def write_parquet(
    file: IO[bytes], columns: Sequence[str], rows: Callable[[], Iterator[Row]], source: object
) -> None:
    """A column's type is that of its values, or text if they differ.

    If the rows come from a Parquet `source`, its columns are copied as they are.
    """
    copied = source.schema if isinstance(source, Parquet) else pa.schema([])
    found: dict[str, set[Any]] = {name: set() for name in columns[len(copied) :]}
    for row in rows():
        for name, kinds in found.items():
            kinds.update(_kinds(row.values.get(name)))
    types = {name: _type(kinds) or pa.string() for name, kinds in found.items()}
    added = [pa.field(_encodable(name), kind) for name, kind in types.items()]
    named = (field.with_name(name) for field, name in zip(copied, columns, strict=False))
    schema = pa.schema([*named, *added], copied.metadata)
    batches = (
        pa.record_batch([*kept, *(_array(some, *typed) for typed in types.items())], schema=schema)
        for some, kept in _in_batches(rows(), source)
    )
    with pq.ParquetWriter(file, schema) as writer:
        while group := list(islice(batches, _GROUP_ROWS // _READ_ROWS)):
            writer.write_table(pa.Table.from_batches(group))


def _in_batches(rows: Iterator[Row], source: object) -> Iterator[tuple[list[Row], list[Any]]]:
    if not isinstance(source, Parquet):
        yield from ((some, []) for some in iter(lambda: list(islice(rows, _READ_ROWS)), []))
        return
    row, first = next(rows, None), 1
    for batch in source.batches():
        some = []
        while row and row.line < first + len(batch):
            some.append(row)
            row = next(rows, None)
        # In runs of neighbours, since Arrow can slice every type but cannot `take` from some.
        for _, run in groupby(enumerate(some), lambda pair: pair[1].line - pair[0]):
            neighbours = [each for _, each in run]
            yield neighbours, batch.slice(neighbours[0].line - first, len(neighbours)).columns
        if not row:
            return
        first += len(batch)


def _kinds(value: Any) -> set[Any]:
    if isinstance(value, list):
        return {list, *((list, kind) for item in value for kind in _kinds(item))}
    if type(value) is int and abs(value) > 2**53:  # which a float beside it could not hold
        return {int, _LONG} if abs(value) < 2**63 else {object}
    return set() if value is None else {type(value)}


def _type(kinds: set[Any]) -> Any:
    """None unless one type holds them all."""
    if list in kinds and all(isinstance(kind, tuple) for kind in kinds - {list}):
        inner = _type({kind for _, kind in kinds - {list}} or {str})
        return None if inner is None else pa.list_(inner)
    kinds = {float} if kinds == {int, float} else kinds - {_LONG}
    return _TYPES.get(next(iter(kinds))) if len(kinds) == 1 else None


def _array(rows: list[Row], column: str, kind: Any) -> Any:
    values = [row.values.get(column) for row in rows]
    if kind == pa.string():
        values = [None if value is None else as_text(value) for value in values]
    return pa.array(_encodable(values), kind)


def _encodable(value: Any) -> Any:
    """JSON can spell half of a character, which UTF-8 cannot."""
    if isinstance(value, list):
        return [*map(_encodable, value)]
    return value.encode(errors="backslashreplace") if isinstance(value, str) else value
