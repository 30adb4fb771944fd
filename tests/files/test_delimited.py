import cProfile
import csv
import io
import random

import pytest

from chairlift.files import delimited
from chairlift.files.table import Reading, Table
from chairlift.files.text import TextFile


def rows_of(tmp_path, content, **reading):
    (path := tmp_path / "file").write_bytes(content.encode())
    with TextFile(path) as file:
        return list(Table(file, {"text"}.issubset, "", reading=Reading(**reading)))


def texts_of(tmp_path, content, **reading):
    """None stands for a row that fails."""
    rows = rows_of(tmp_path, content, **reading)
    return [None if row.problem else row.values["text"] for row in rows]


def test_quotes_that_never_close_take_linear_work():
    def calls(count):
        with cProfile.Profile() as profile:
            found = list(delimited.records(['12","x\n'] * count, ","))
        assert [(r.line, r.problem) for r in found] == [
            (line, "a quote is not closed") for line in range(1, count + 1)
        ]
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1000) < 2.2 * calls(500)


def test_a_quoted_cell_may_start_where_a_stray_quote_was_found_out(tmp_path):
    content = 'id,text\n1,"open\n2,fine\n3,"two\nlines"\n'
    assert texts_of(tmp_path, content) == [None, "fine", "two\nlines"]


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ('id\ttext\n1\t"Great value\n2\tfine\n3\tscreen of 24"\n', [2, 3, 4]),
        ('id,text\n1,"Great value\n\n2,fine\n3,screen of 24"\n', [2, 4, 5]),
        ('text,mood\n"Great value,up\nscreen of 24",down\n', [2, 3]),
        ('id, text\n1, "Great value\n2, screen of 24"\n', [2, 3]),
    ],
)
def test_rows_that_stray_quotes_join_fail_by_number(tmp_path, content, lines):
    rows = rows_of(tmp_path, content)
    assert [row.line for row in rows] == lines and all("--multiline" in r.problem for r in rows)
    (text,) = texts_of(tmp_path, content, multiline=True)
    assert text.startswith("Great value") and text.endswith("screen of 24")


@pytest.mark.parametrize("text", ["Hello\nThanks, Ann", "Hello\nThanks,Ann", "Hello\nthere"])
def test_a_letter_is_not_taken_for_rows(tmp_path, text):
    assert texts_of(tmp_path, f'id,text\n1,"{text}"\n') == [text]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ("  indented ", "  indented "),
        (' "a, b" ', "a, b"),
        ('"a\r\nb\rc\n"', "a\r\nb\rc\n"),
        ('"Best" phone ever', '"Best" phone ever'),
        ('a 24" screen', 'a 24" screen'),
        (r'"a \"quiet\" kettle"', 'a "quiet" kettle'),
        (r'"C:\temp\"', "C:\\temp\\"),
        (r'"{""a"": ""\""b\""""}"', r'{"a": "\"b\""}'),
        ('"a "quiet" kettle"', None),
    ],
)
def test_a_cell_is_read_as_it_was_meant(tmp_path, cell, text):
    assert texts_of(tmp_path, f'id,text,more\r\n"1",{cell},x\r\n2,last,y') == [text, "last"]


def as_spark_writes(rows):
    def cell(text):
        escaped = text.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if set(text) & set(',"\r\n') else text

    return "".join(",".join(map(cell, row)) + "\n" for row in rows)


def as_excel_and_pandas_write(rows):
    csv.writer(file := io.StringIO()).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("write", [as_spark_writes, as_excel_and_pandas_write])
def test_what_other_programs_write_is_read_back(tmp_path, write):
    rng = random.Random(0)
    for _ in range(200):
        texts = ['say "hi"', *("".join(rng.choices('a ,"\\\r\n', k=6)) for _ in range(5))]
        content = write([("id", "text"), *((str(i), text) for i, text in enumerate(texts))])
        assert texts_of(tmp_path, content, multiline=True) == texts, content


def test_every_column_is_kept(tmp_path):
    (row,) = rows_of(tmp_path, ",text,Other,other,Other,\n0,a,b,c,d,a note\n")
    assert [*row.values] == ["column 1", "text", "Other", "other", "Other (2)", "column 6"]
    assert [*row.values.values()] == ["0", "a", "b", "c", "d", "a note"]


def test_a_repeated_header_is_counted_and_named(tmp_path, caplog):
    assert texts_of(tmp_path, "id,text\n1,a\n\ufeffid,text\n2,b\nid,text\n") == ["a", "b"]
    assert "(2 in all: line 3, 5)" in caplog.text


def test_a_markdown_fence_is_no_row(tmp_path):
    assert texts_of(tmp_path, "Here it is:\n```csv\ntext\na\n```\nEnjoy\n") == ["a", None]
    assert texts_of(tmp_path, '```json\n{"text": "a"}\n```\n') == ["a"]
    assert texts_of(tmp_path, "text\n```\n") == ["```"]
