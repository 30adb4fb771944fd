"""Files at each limit and just past it, with memory and time capped."""

import io
import struct
import zipfile
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from caps import memory_cap

from chairlift import ChairliftError
from chairlift.checkpoint.gguf import read_header
from chairlift.files.readers import open_table
from chairlift.files.source import Source
from chairlift.files.store import HEADER, entry_name
from chairlift.loading.stores import model_store, prefix_store

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


def read_table(path, whole=True):
    with Source(path) as source:
        rows = open_table(source, lambda names: "text" in names, "text").rows
        assert sum(1 for _ in rows) if whole else rows.columns == ["text"]


def workbook(path, formatted=()):
    (book := openpyxl.Workbook()).active["A1"], book.active["A2"] = "text", 1
    for row, column in formatted:
        book.active.cell(row, column).number_format = "0.0"
    book.save(path)


def last_row(path, row):
    """By hand, since the library will not write one past Excel's last."""
    workbook(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            part = source.read(name).replace(b'r="2"', b'r="%d"' % row)
            target.writestr(name, part.replace(b'r="A2"', b'r="A%d"' % row))
    read_table(path)


def cells(path, count):
    rows, rest = divmod(count - 1, 16384)
    workbook(path, [*((2 + row, 16384) for row in range(rows)), (2 + rows, rest)])
    read_table(path)


def part(name, packed):
    """It takes that many bytes in the archive, and the directory states its size."""

    def read(path, size):
        workbook(plain := io.BytesIO())
        with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as target:
            parts = {name: b"<sst/>"} | {each: source.read(each) for each in source.namelist()}
            link = b'<Relationship Id="s" Type="/sharedStrings" Target="sharedStrings.xml"/></Rel'
            for each, content in parts.items():
                content = content.replace(b"</Rel", link)
                target.writestr(each, content.ljust(packed if each == name else 0))
            target.getinfo(name).file_size = size
        read_table(path)

    return read


def parquet_rows(path, count):
    pq.write_table(pa.table({"text": pa.nulls(count)}), path)
    read_table(path, whole=False)


def row_group(path, mebibytes):
    column = pa.chunked_array([pa.array(["x" * (2**20 - 64)])] * mebibytes)
    plain = {"use_dictionary": False, "write_statistics": False, "compression": "lz4"}
    pq.write_table(pa.table({"text": column}), path, **plain)
    read_table(path, whole=False)


def name_of(index):
    return struct.pack("<Q8s", 8, b"%08d" % index)


def gguf(path, keys=(), tensors=(), padding=0):
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)))
        file.writelines(name_of(i) + rest for i, rest in [*enumerate(keys), *enumerate(tensors)])
        file.truncate(file.tell() + padding + 32 * (len(tensors) + 1))
    read_header([path])


def header_bytes(path, size):
    length = size - 24 - 16 - 12
    gguf(path, [struct.pack("<IQ", 8, length)], padding=length)


def keys(path, count):
    gguf(path, [struct.pack("<IB", 0, 0)] * count)


def items(path, count):
    gguf(path, [struct.pack("<IIQ", 9, 0, count)], padding=count)


def tensors(path, count=1, rank=1):
    listed = [struct.pack(f"<I{rank}QIQ", rank, *[1] * rank, 0, 32 * i) for i in range(count)]
    gguf(path, tensors=listed)


# The row, a file's writing and reading for a size, the limit, and a word of the refusal.
FILES = [
    ("a workbook", last_row, 2**20, "1,048,576 rows"),
    ("a workbook", cells, 50_000_000, "50,000,000 cells"),
    ("a workbook", part("xl/worksheets/sheet1.xml", 2**23), 2**30, "1,073,741,824"),
    ("a workbook", part("xl/sharedStrings.xml", 2**21), 2**28, "268,435,456"),
    ("a workbook", part("xl/styles.xml", 2**20), 2**24, "16,777,216"),
    ("a workbook", part("xl/worksheets/sheet1.xml", 10**6), 200 * 10**6, "200,000,000"),
    ("a Parquet file", parquet_rows, 10**8, "100,000,000"),
    ("a Parquet file", row_group, 2048, "2,147,483,648"),
    ("a GGUF file's header", header_bytes, 2**26, "64 MiB"),
    ("a GGUF file's header", keys, 2**16, "65,536"),
    ("a GGUF file's header", tensors, 2**16, "65,536"),
    ("a GGUF file's header", lambda path, n: tensors(path, rank=n), 4, "5 dimensions"),
    ("a GGUF file's header", items, 2**22, "4,194,304"),
]


@pytest.mark.parametrize("case", FILES, ids=lambda case: f"{case[0]} {case[2]}")
def test_a_file(tmp_path, case):
    _, read, limit, named = case
    with memory_cap(2048):
        read(tmp_path / "at", limit)
        with pytest.raises(ChairliftError, match=named):
            read(tmp_path / "past", limit + 1)


@pytest.mark.parametrize(("make", "gibibytes"), [(model_store, 64), (prefix_store, 16)])
def test_a_cache_lets_its_oldest_entry_go(tmp_path, monkeypatch, make, gibibytes):
    """It keeps a 32nd of its room free, so that it need not be measured at every write."""
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**40))
    (store := make(tmp_path)).create()
    old = store.folder / entry_name("weights", bytes(16))
    for size, stays in (((gibibytes << 25) * 31, True), ((gibibytes << 30) - HEADER, False)):
        store.folder.joinpath(new := entry_name("costs", bytes(16))).unlink(missing_ok=True)
        with old.open("wb") as file, memory_cap(64):
            file.truncate(size)  # sparse
            assert make(tmp_path).write(new, memoryview(b"x"))
        assert old.exists() == stays
