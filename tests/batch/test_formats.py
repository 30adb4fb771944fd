"""Excel and Parquet, in and out."""

import io
import random
import signal
import subprocess
import sys
from datetime import UTC, date, datetime, time
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import command, eventually
from jobs import SHEET, book, packed, read, repacked

from chairlift.files import parquet, readers, workbook

TABLE = ["--prompt", "{text}", "--max-tokens", 2]


def test_a_workbooks_types_survive(batch, tmp_path):
    names = ["Text", "zip", "code", "day", "moment", "clock", "share", "vip"]
    values = ["hi", "00123", 45, date(2024, 2, 1), datetime(2024, 2, 1, 9, 30), time(9), 0.25, True]
    formats = {"C4": "0000", "G4": "0%"}
    content = book(formats, Notes=[["nothing"]], Data=[["My export"], [], names, values, []])
    values[2] = "0045"
    (row,) = batch(content, *TABLE, name="in.xlsx", output="out.parquet")
    assert [row[name] for name in names] == values and row["line"] == 4
    (row,) = batch(content, *TABLE, name="in.xlsx", output="out.csv")
    spelled = ["00123", "0045", "2024-02-01", "2024-02-01 09:30:00", "09:00:00", "0.25", "true"]
    assert [row[name] for name in names[1:]] == spelled
    (row,) = batch(content, *TABLE, name="in.xlsx", output="out.xlsx")
    assert [row[name] for name in names] == [*values[:3], datetime(2024, 2, 1), *values[4:]]
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [sheet[place].number_format for place in ("D2", "G2")] == ["yyyy-mm-dd", "0%"]


def test_text_stays_text_in_a_workbook(batch, tmp_path):
    texts = ["=1+1", "#N/A", "007", "+44 20", "a\x01b", "_x0001_", "😊" * 20000]
    content = "text,=note\n" + "".join(f"a,{text}\n" for text in texts)
    for _ in range(2):
        rows = batch(content, *TABLE, output="out.xlsx", status=3)
        assert [bool(row["error"]) for row in rows] == [False] * 6 + [True]
        assert "line 8: '=note' is cut off" in batch.printed and "6 rows answered" in batch.out
    column = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B"]
    assert {cell.data_type for cell in column} == {"s"}
    again = batch((tmp_path / "out.xlsx").read_bytes(), *TABLE, name="in.xlsx")
    assert [row["=note"] for row in again] == [*texts[:-1], "😊" * 16378 + " [cut off]"]


def test_a_sheet_can_be_chosen(batch):
    content = book(One=[["text"], ["a"]], Two=[["text"], ["b"], ["c"]], Blank=[["text"]])
    batch(content, *TABLE, name="in.xlsx", status=1)
    assert "in 2 sheets, 'One, Two'" in batch.printed and "--sheet" in batch.printed
    rows = batch(content, *TABLE, "--sheet", "two", name="in.xlsx")
    assert [row["text"] for row in rows] == ["b", "c"]
    for flags, named in [
        (["--sheet", "One"], "another sheet"),
        (["--sheet", "3"], "only 'One, Two, Blank'"),
    ]:
        batch(content, *TABLE, *flags, name="in.xlsx", status=1)
        assert named in batch.printed


def test_parquet_columns_are_copied_as_they_are(batch, monkeypatch):
    monkeypatch.setattr(parquet, "_READ_ROWS", 2)
    table = pa.table(
        {
            "text": pa.array([*"abcde"]).dictionary_encode(),
            "id": pa.array([2**64 - 1] * 5, pa.uint64()),
            "at": pa.array([1] * 5, pa.timestamp("ns")),
            "utc": [datetime(2024, 2, 1, tzinfo=UTC)] * 5,
            "price": [Decimal("1.50")] * 5,
            "parts": [[{"a": b"\xff"}]] * 5,
        }
    )
    content = packed(table, row_group_size=3)
    for rows in (3, 5):
        flags = [*TABLE, "--limit", rows]
        made = batch(content, *flags, name="in.parquet", output="out.parquet", read=pq.read_table)
        assert made.select(table.column_names).schema == pq.read_schema(io.BytesIO(content))
        assert made.select(range(1, 6)).equals(table.select(range(1, 6)).slice(0, rows))
        assert made["text"].to_pylist() == [*"abcde"[:rows]]
    row = batch(content, *TABLE, name="in.parquet", output="out.xlsx")[0]
    assert [row[key] for key in ("id", "utc", "price")] == [
        str(2**64 - 1),
        "2024-02-01 00:00:00+00:00",
        1.5,
    ]


def test_json_values_get_the_parquet_type_that_holds_them(batch):
    lines = [
        '{"text": "a", "n": 1, "mixed": 1, "tags": [], "id": 9007199254740993, "odd": "\\ud83d"}',
        '{"text": "b", "n": 0.5, "mixed": "x", "tags": ["t"], "id": 1}',
    ]
    rows = batch("\n".join(lines), *TABLE, name="in.jsonl", output="out.parquet")
    assert [[row[key] for key in ("n", "mixed", "tags", "id", "odd")] for row in rows] == [
        [1.0, "1", [], 2**53 + 1, "\\ud83d"],
        [0.5, "x", ["t"], 1, None],
    ]


def test_edits_to_an_export_are_not_written_over(batch, tmp_path):
    batch("text\na\nb\n", *TABLE, "--limit", 1, output="out.xlsx")
    (path := tmp_path / "out.xlsx").write_bytes(edited := book(Mine=[["notes"]]))
    batch("text\na\nb\n", *TABLE, output="out.xlsx", status=1)
    assert "move it away" in batch.printed and path.read_bytes() == edited
    path.unlink()
    assert len(batch("text\na\nb\n", *TABLE, output="out.xlsx")) == 2
    assert "1 of them before this run" in batch.out


def test_damaged_and_enormous_files_are_refused(batch, tmp_path, monkeypatch):
    def refused(named, content, *flags, output="out.csv"):
        batch(content, *TABLE, *flags, name="in", output=output, status=1)
        assert named in batch.printed and not list(tmp_path.glob("out*"))

    good, table = book(Data=[["text"], ["a"]]), packed(pa.table({"text": ["a"] * 99}))
    refused("damaged", good[:-99])
    refused("damaged", repacked(good, SHEET, lambda xml: xml[:-40]))
    refused("too large", repacked(good, "xl/styles.xml", lambda xml: xml + b" " * 2**24))
    refused("too large", repacked(good, SHEET, lambda xml: xml + b" " * 2**24))
    refused("password-protected", b"\xd0\xcf\x11\xe0" + bytes(99))
    refused("damaged", table[:-9])
    refused("damaged", table[:4] + bytes(40) + table[44:])
    refused("but has 'body'", packed(pa.table({"body": ["a"]})))
    refused("--encoding is for text", good, "--encoding", "utf8")
    refused("--sheet is for Excel", table, "--sheet", "Data")
    refused("1,048,576 rows", repacked(good, SHEET, lambda x: x.replace(b'r="2"', b'r="99999999"')))
    monkeypatch.setattr(workbook, "MAX_ROWS", 99)
    refused("a sheet holds 98 rows", table, output="out.xlsx")
    monkeypatch.setattr(workbook, "MAX_CELLS", 1)
    refused("more than 1 cells", good)
    monkeypatch.setattr(parquet, "MAX_GROUP_BYTES", 9)
    refused("a row group of", table)
    monkeypatch.setattr(parquet, "MAX_ROWS", 98)
    refused("more than 98 rows", table)
    monkeypatch.setattr(readers, "find_spec", lambda name: None)
    refused("tables extra: pip install openpyxl", good)
    refused("tables extra: pip install pyarrow", "text\na\n", output="out.parquet")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_ten_kills_change_nothing(batch, tiny, tmp_path, suffix):
    """JSON lines have a test of their own."""
    content = "text\n" + "".join(f"row {i}\n" for i in range(1500))
    unbroken = batch(content, *TABLE, output=f"whole.{suffix}")
    ending, rng = ".rows" * (suffix != "csv"), random.Random(0)
    journal, size = (
        tmp_path / f"out.{suffix}{ending}",
        (tmp_path / f"whole.{suffix}{ending}").stat().st_size,
    )
    flags = [
        "batch",
        tmp_path / "in.csv",
        "-o",
        tmp_path / f"out.{suffix}",
        "--model",
        tiny,
        *TABLE,
    ]
    goals = [
        *sorted(rng.sample(range(size * 2 // 3), 9)),
        size,
    ]  # the last is as it is sorted or exported
    for goal in goals:
        with subprocess.Popen(
            command(*flags, "--threads", 1), stderr=subprocess.DEVNULL
        ) as process:
            eventually(lambda goal=goal: journal.exists() and journal.stat().st_size >= goal)
            process.send_signal(signal.SIGKILL)
        assert process.returncode or goal == size, "the job ended before it was stopped"
    batch(content, *TABLE, output=f"out.{suffix}")
    assert read(tmp_path / f"out.{suffix}") == unbroken


PEAK = """
import re, sys
from chairlift.files.readers import open_table
from chairlift.files.source import Source
from chairlift.files.parquet import write_parquet
from chairlift.files.workbook import write_workbook

rows = open_table(Source(sys.argv[1]), bool, "").rows
with open(sys.argv[1] + ".out", "wb") as file:
    if sys.argv[1].endswith("parquet"):
        write_parquet(file, ["text"], lambda: iter(rows), rows)
    else:
        write_workbook(file, ["text"], rows, print)
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_reading_and_writing_take_flat_memory(tmp_path, suffix):
    def peak(count):
        texts, path = [f"{i} " * 100 for i in range(count)], tmp_path / f"{count}.{suffix}"
        if suffix == "parquet":
            path.write_bytes(packed(pa.table({"text": texts})))
        else:
            path.write_bytes(book(Data=[["text"], *([text] for text in texts)]))
        return int(subprocess.check_output([sys.executable, "-c", PEAK, path]))

    small, large = peak(8_000), peak(80_000)
    print(f"peak KiB: {small} and {large}")
    assert large < 1.2 * small
