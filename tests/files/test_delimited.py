import csv

import pytest

from chairlift.files import delimited
from chairlift.files.table import Table
from chairlift.files.text import TextFile


def rows_of(tmp_path, content):
    (path := tmp_path / "file").write_text(content)
    with TextFile(path) as file:
        table = Table(file, {"text"}.issubset, "")
        assert list(table) == list(table)
        return list(table)


def test_quotes_that_never_close_take_linear_work(monkeypatch):
    parsed, reader = [], csv.reader

    def counting(lines, **options):
        return reader((parsed.append(line) or line for line in lines), **options)

    monkeypatch.setattr(csv, "reader", counting)
    found = list(delimited.records(['12","x\n'] * 1000, ","))
    assert [(r.line, r.problem) for r in found] == [
        (line, "a quote is not closed") for line in range(1, 1001)
    ]
    assert len(parsed) <= 2000


def test_a_quoted_cell_may_start_where_a_stray_quote_was_found_out(tmp_path):
    rows = rows_of(tmp_path, 'id,text\n1,"open\n2,fine\n3,"two\nlines"\n')
    assert [row.values["text"] for row in rows] == ["", "fine", "two\nlines"]


@pytest.mark.parametrize(
    ("content", "warnings"),
    [
        ('id\ttext\n1\t"Great value\n2\tfine\n3\tscreen of 24"\n', 1),
        ('id,text\n1,"Great value\n\n2,fine\n3,screen of 24"\n', 1),
        ('id\ttext\n1\t"Great value\nfine\nscreen"\n', 0),
    ],
)
def test_rows_that_stray_quotes_join_are_named(tmp_path, caplog, content, warnings):
    assert len(rows_of(tmp_path, content)) == 1
    assert caplog.text.count("a quote on line 2 joins") == warnings
