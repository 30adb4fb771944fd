"""The model reads what a person sees, and the cells come out as they went in."""
# ruff: noqa: RUF001

import csv
import io
import json
import re
import uuid
import zipfile
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jobs import FORMATS, SHEET, book, packed, repacked

from chairlift import OptionError
from chairlift.batch.inputs import TableInput
from chairlift.batch.labels import Spellings
from chairlift.files import xlsx
from chairlift.files.formulas import is_formula
from chairlift.files.source import Source
from chairlift.files.table import Reading

TABLE = ["--prompt", "{text}", "--max-tokens", 1]


@pytest.fixture
def prompts(tmp_path):
    """What each row of a file asks the model, or why it fails."""

    class Asking:
        def request(self, text, ordinal):
            return text

    def read(content, prompt="{text}"):
        (path := tmp_path / "in").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        with Source(path) as source:
            tasks = TableInput(source, prompt, Reading()).tasks(Asking(), None, ())
            return [task.request or task.problem for task in tasks]

    return read


def merged(content, *ranges):
    listed = "".join(f'<mergeCell ref="{each}"/>' for each in ranges)
    ending = f"</sheetData><mergeCells>{listed}</mergeCells>".encode()
    return repacked(content, SHEET, lambda xml: xml.replace(b"</sheetData>", ending))


@pytest.mark.parametrize("name", ["What's wrong?", "Q2: fault", 'Size (")', "#", "'s", "größe"])
def test_a_column_may_have_any_name(prompts, name):
    csv.writer(content := io.StringIO()).writerows([["id", name], ["7", "cell"]])
    assert prompts(content.getvalue(), f"{{{name}}}") == ["cell"]
    assert prompts(content.getvalue(), f"{{id}} {{{name.upper().replace('SS', 'ß')}}}") == [
        "7 cell"
    ]
    assert prompts(content.getvalue(), f"{{id}} {{{{{name}}}}}") == [f"7 {{{name}}}"]


def test_an_example_in_braces_is_text_and_a_misspelled_column_is_refused(prompts):
    content = "text,What's wrong?,Q2: fault\na,b,c\n"
    for example in ('{"text": "..."}', "{text: ...}", "{'text'}", "{}", '{"a": {"b": 1}}'):
        assert prompts(content, "{text} " + example) == ["a " + example]
    for name in ("What's right?", "Q2: falt"):
        with pytest.raises(OptionError, match="needs a column for each of " + name[:6]):
            prompts(content, f"{{text}} {{{name}}}")


@pytest.mark.parametrize("output", FORMATS)
def test_columns_may_share_a_name_that_is_not_used(batch, output):
    table = pa.Table.from_arrays([["a"], ["b"], ["c"]], ["text", "Other", "Other"])
    for content in ("text,Other,Other\na,b,c\n", packed(table)):
        (row,) = batch(content, *TABLE, "--overwrite", output=output)
        assert (row["Other"], row["Other (2)"]) == ("b", "c")
    batch(content, "--prompt", "{other}", "--overwrite", output=output, status=1)
    assert "two columns named 'other'" in batch.printed


def test_a_row_of_groups_may_stand_above_the_header(prompts):
    assert prompts("Who,What\nid,text\n1,a\n", "{id} {text}") == ["1 a"]
    with pytest.raises(OptionError, match="if line 2 is the header"):
        prompts("Who,What\nid,text\n1,a\n")


def test_a_workbook_is_read_as_it_is_shown(prompts):
    rows = [["text", date(2024, 2, 1)], [0.35, True], [date(2024, 2, 1), 5]]
    content = book({"A2": "0%", "A3": "mm-dd-yy", "B1": "mmm yy", "B3": '0.0" kg"'}, Data=rows)
    assert prompts(content, "{text}, {Feb 24}") == ["35%, TRUE", "2024-02-01, 5.0 kg"]
    from_1904 = repacked(
        content,
        "xl/workbook.xml",
        lambda x: re.sub(rb"<workbookPr\b", rb'\g<0> date1904="1"', x),
    )
    assert prompts(from_1904)[1] == "2028-02-02"


def test_merged_cells_are_seen_in_all_their_places(prompts, monkeypatch):
    rows = [["Team", "text", "Score"], [None, None, "old", "new"], ["A", "a", 1], [None, "b", 2, 3]]
    content = merged(book(Data=rows), "A1:A2", "B1:B2", "C1:D1", "A3:A4", "C3:D3")
    assert prompts(content, "{team} {text}") == ["A a", "A b"]
    assert prompts(content, "{text} {old} {new}") == ["a 1 1", "b 2 3"]
    monkeypatch.setattr(xlsx, "MAX_MERGES", 4)
    with pytest.raises(OptionError, match="more than 4 merged ranges"):
        prompts(content)


@pytest.mark.parametrize("ranges", [["D1:F3"], ["D1:D3"]])
def test_a_note_beside_the_table_swallows_no_rows(prompts, ranges):
    rows = [["id", "text", None, "A note"], [1, "a"], [2, "b"], [3, "c"]]
    assert prompts(merged(book(Data=rows), *ranges)) == ["a", "b", "c"]


def test_units_and_a_sheet_of_explanations_are_passed_over(prompts):
    data = [["id", "text"], [None, "(free text)"], [1, "a"]]
    assert prompts(merged(book(Data=data), "A1:A2")) == ["a"]
    legend = [["Columns"], ["id", "a number"], ["text", "the review"], ["stars", "1 to 5"]]
    assert prompts(book(Legend=legend, Data=[data[0], data[2]])) == ["a"]


def test_a_merged_amount_is_not_doubled_in_the_output(batch):
    content = merged(book(Data=[["text", "total"], ["a", 100], ["b", None]]), "B2:B3")
    assert [row["total"] for row in batch(content, *TABLE, name="in.xlsx")] == [100, None]


@pytest.mark.parametrize(
    ("start", "texts"),
    [
        ("id\ttext\n1\t{}\n2\t{}\n3\t{}\n", ["Fine", "I tried to call, text, and mail", "No, text me"]),
        ("id,text\n1,{}\n2,{}\n3,{}\n", ["Fine", "call; text; mail", "Late"]),
        ("text\n{}\n{}\n{}\n", ["good", "Text, call or mail me", "bad"]),
        ("| id | text |\n|---|:--|\n| 1 | {} |\n", ["a"]),
        ('text,label\n"{}",ship\n', ["Hi team,\n\nMy order is late."]),
        ('name,text\nAnn,"{}"\n', ["Price list\nTotal 1,200"]),
    ],
)  # fmt: skip
def test_a_cells_own_words_and_commas_are_no_layout(prompts, start, texts):
    assert prompts(start.format(*texts)) == texts


def test_a_row_that_has_the_name_is_no_header(prompts):
    with pytest.raises(OptionError, match="it starts 'id,review"):
        prompts("id,review,kind,note\n1,good,mail,\n2,bad,text,x\n3,c,mail,x\n")


@pytest.mark.parametrize("saved", [b"<v></v>", b"<v>0</v>"], ids=["openpyxl", "XlsxWriter"])
def test_a_formula_with_no_saved_result_fails_the_rows_that_use_it(batch, prompts, saved):
    def with_result(result):
        plain = book(Data=[["text", "more"], ["=1+1"], ["a", "=2+2"]])
        return repacked(plain, SHEET, lambda xml: re.sub(b"<v ?/>|<v></v>", result, xml))

    rows = batch(with_result(saved), *TABLE, name="in.xlsx", status=3)
    assert "line 2: its text is the formula '=1+1'" in rows[0]["error"]
    assert (rows[1]["more"], rows[1]["error"]) == ("=2+2", None)
    assert prompts(with_result(b"<v>2</v>")) == ["2", "a"]


@pytest.mark.parametrize("output", FORMATS)
def test_a_note_under_no_name_is_kept(batch, output):
    content = book(Data=[["id", "text"], [1, "a", "a note"], [2, "b"]])
    rows = batch(content, *TABLE, name="in.xlsx", output=output)
    assert [row.get("column 3") or None for row in rows] == ["a note", None]


def test_parts_that_are_not_needed_cannot_refuse_a_workbook(prompts):
    content = book({"A2": "0%"}, Data=[["text"], [0.35]])
    for part, change in [
        ("xl/styles.xml", lambda xml: xml.replace(b"<fill>", b"<fill/><fill>", 1)),
        ("docProps/core.xml", lambda xml: b"not XML"),
        ("xl/theme/theme1.xml", lambda xml: bytes(2**24 + 1)),
        (SHEET, lambda xml: xml.replace(b"<sheetView ", b'<sheetView newer="1" ')),
        (SHEET, lambda xml: re.sub(rb' r="\w+"', b"", xml)),
        (SHEET, lambda xml: xml.replace(b"schemas.openxmlformats.org", b"purl.oclc.org/ooxml")),
    ]:
        assert prompts(repacked(content, part, change)) == ["35%"], part


def test_shared_and_rich_texts_are_read(prompts):
    link = b'<Relationship Id="s" Type="/sharedStrings" Target="/xl/Texts.xml"/></Rel'
    content = book(Data=[["text"], [0], [1]])
    content = repacked(content, "xl/_rels/workbook.xml.rels", lambda x: x.replace(b"</Rel", link))
    file = io.BytesIO(repacked(content, SHEET, lambda xml: xml.replace(b't="n"', b't="s"')))
    texts = (
        "<si><r><t>bo</t></r><r><t>ld</t></r></si><si><t>東京</t><rPh><t>トウキョウ</t></rPh></si>"
    )
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("xl/texts.xml", f'<sst xmlns="main">{texts}</sst>')
    assert prompts(file.getvalue()) == ["bold", "東京"]


@pytest.mark.parametrize("output", FORMATS)
def test_every_arrow_type_passes_through_a_trial(batch, output):
    nanoseconds = pa.timestamp("ns")
    columns = {
        "text": pa.array(["a"] * 3, pa.string_view()),
        "bytes": pa.array([b"b"] * 3, pa.binary_view()),
        "views": pa.array([["a"]] * 3, pa.list_(pa.string_view())),
        "single": pa.array([0.1] * 3, pa.float32()),
        "wide": pa.array([Decimal("1.5")] * 3, pa.decimal256(50, 1)),
        "times": pa.array([[1]] * 3, pa.list_(nanoseconds)),
        "nested": pa.array([{"at": 1}] * 3, pa.struct([("at", nanoseconds)])),
        "map": pa.array([[("k", 1)]] * 3, pa.map_(pa.string(), nanoseconds)),
        "taken": pa.array([1] * 3, pa.duration("ns")),
        "clock": pa.array([1] * 3, pa.time64("ns")),
        "far": pa.array([3_000_000] * 3, pa.date32()),
        "id": pa.array([uuid.UUID(int=1).bytes] * 3, pa.uuid()),
        "nothing": pa.nulls(3),
    }
    content, parquet = packed(pa.table(columns)), output.endswith("parquet")
    options = {"read": pq.read_table} if parquet else {}
    made = batch(content, *TABLE, "--limit", 1, name="in.parquet", output=output, **options)
    if parquet:
        assert made.select([*columns]).equals(pq.read_table(io.BytesIO(content)).slice(0, 1))
    else:
        assert [(str(row["single"]), row["text"]) for row in made] == [("0.1", "a")]


KEPT = ["-1,234.50", "-1e-05", "-.5", "-12%", "-$5", "-1.234,50 €", "-5 kg", "-inf", "-", "---"]
KEPT += ["+44 20 7946 0958", "+1 (555) 010-0100", "@ann", "@ann thanks!", "007", "  in ", "\ttab"]
KEPT += ["a\r\nb\rc\n"]
RUN = ["=1+1", " =A1", "\t=A1", "-1+1", "+1-555-0100", "- item", "-A1", "-$A$1", "@SUM(A1)", "＝A1"]
RUN += ["-2+3+cmd|' /C calc'!A0", "@cmd|x!A0", '+HYPERLINK("a")', "-1 +A1", "+1 1\n=A1"]


def test_only_formulas_are_escaped(batch):
    assert [*filter(is_formula, KEPT + RUN)] == RUN
    csv.writer(content := io.StringIO()).writerows([["text", "x"], *(["a", x] for x in KEPT + RUN)])
    rows = batch(content.getvalue(), *TABLE, output="out.csv")
    assert [row["x"] for row in rows] == KEPT + [f"'{text}" for text in RUN]
    rows = batch(content.getvalue(), *TABLE, "--no-escape", output="raw.csv")
    assert [row["x"] for row in rows] == KEPT + RUN


def test_line_ends_in_a_cell_do_not_change_its_prompt(prompts):
    assert prompts('id,text\r\n1,"a\r\nb"\r\n2,"a\rb"\r\n') == ["a\nb"] * 2


def test_lines_that_quotes_join_can_be_retried_as_one_row(batch):
    content = 'id,text\n1,"a\n2,b"\n3,c\n'
    assert len(batch(content, *TABLE, status=3)) == 3
    rows = batch(content, *TABLE, "--multiline", "--retry-failed")
    assert [row["text"] for row in rows] == ["a\n2,b", "c"]


def test_numbers_as_labels_are_matched_by_value(batch, tmp_path):
    found = map(
        Spellings(["-1", "0", "1", "2.5"]).label, ["−1", "-1.0", "+1E+00", "0,0", "2,50", "10"]
    )
    assert [*found] == ["-1", "-1", "1", "0", "2.5", None]
    (shown := tmp_path / "shown.csv").write_text("text,label\na,-1.0\nb,1\nc,1.0\n")
    flags = ["--prompt", "{text}", "--examples", shown, "--truth", "truth", "--json"]
    content = book({"B2": "0.00", "B3": "0;(0)"}, Data=[["text", "truth"], ["a", 1], ["b", -1]])
    batch(content, *flags, "--labels", "-1,0,1", "--describe", "-1.0", "bad", name="in.xlsx")
    assert json.loads(batch.out)["accuracy"]["rows"] == 2
    batch(content, *flags, "--overwrite", name="in.xlsx")
    assert [*json.loads(batch.out)["labels"]] == ["-1.0", "1"]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("labels.csv", "```csv\nlabel\nХорошо\nПлохо\n```\n".encode(), []),
        ("labels.txt", "```\nХорошо\nПлохо\n```\n".encode(), []),
        ("labels.txt", "Хорошо\nПлохо\n".encode("cp1251"), []),
        ("labels.txt", "Хорошо\nПлохо\n".encode("cp866"), ["--encoding", "cp866"]),
        ("labels.txt", "Хорошо\nПлохо\n".encode(), ["--encoding", "cp866"]),
    ],
    ids=range(5),
)
def test_files_of_labels_as_people_save_them(batch, tmp_path, name, content, flags):
    (labels := tmp_path / name).write_bytes(content)
    batch("text\na\n", "--prompt", "{text}", "--labels", labels, "--json", *flags)
    assert [*json.loads(batch.out)["labels"]] == ["Хорошо", "Плохо"]


def test_a_job_keeps_the_encoding_that_it_began_with(batch, monkeypatch):
    content = "text\nОтличный товар\nПлохо\n".encode("cp1251")
    batch(content, *TABLE, "--limit", 1)
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "cp1252"})
    assert [row["text"] for row in batch(content, *TABLE)] == ["Отличный товар", "Плохо"]


@pytest.mark.parametrize(
    ("flags", "thinking"),
    [
        ([], None),
        (["--thinking", "off"], False),
        (["--fields", "a:bool"], False),
        (["--fields", "a:bool", "--thinking", "on"], True),
    ],
)
def test_fields_do_not_think_unless_asked(batch, bodies, flags, thinking):
    batch("text\na\n", "--prompt", "{text}", "--max-tokens", 1, *flags, status=None)
    assert bodies[-1].get("chat_template_kwargs", {}).get("enable_thinking") == thinking


def test_a_request_decides_its_own_thinking(batch, bodies):
    asked = [{}, {"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "low"}]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    lines = (
        json.dumps({"custom_id": i, "url": "/v1/chat/completions", "body": chat | more})
        for i, more in enumerate(asked)
    )
    batch("\n".join(lines), "--thinking", "off", name="in.jsonl")
    variables = [body.get("chat_template_kwargs") for body in bodies[-3:]]
    assert variables == [{"enable_thinking": False}, {"enable_thinking": True}, None]
