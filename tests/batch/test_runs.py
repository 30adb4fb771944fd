"""Trials, retries, and files that change under a job."""

import json

import pytest
from jobs import FORMATS

from chairlift.batch.local import LocalRunner

ROWS = "text\n" + "".join(f"row {i}\n" for i in range(8))
TABLE = ["--prompt", "{text}", "--max-tokens", 4]


def test_a_trial_shows_its_prompt_and_a_full_run_carries_on(batch, caplog):
    whole = batch(ROWS, *TABLE, output="whole.jsonl")
    assert batch(ROWS, *TABLE, "--limit", 3) == whole[:3]
    assert "| <user>row 0" in caplog.text
    assert batch(ROWS, *TABLE, "--limit", 2) == whole[:3]
    assert batch(ROWS, *TABLE) == whole and "3 of them before this run" in batch.out


@pytest.mark.parametrize("output", ["out.csv", "out.xlsx"])
def test_only_failed_rows_are_retried(batch, output):
    content, short = f"text\na\n{'b' * 100}\nc\n", [*TABLE, "--max-model-len", 64]
    before = batch(content, *short, output=output, status=3)
    assert "too long" in before[1]["error"]
    longer = [*TABLE, "--max-model-len", 256, "--retry-failed", "--json"]
    after = batch(content, *longer, output=output)
    assert json.loads(batch.out)["resumed"] == 2 and after[::2] == before[::2]
    assert after[1]["finish_reason"] and not after[1]["error"]


@pytest.mark.parametrize("output", FORMATS)
def test_only_overwrite_discards_a_file(batch, tmp_path, output):
    (path := tmp_path / output).write_text("mine")
    batch(ROWS, *TABLE, output=output, status=1)
    assert "pass --overwrite" in batch.printed
    batch(ROWS, *TABLE, "--overwrite", "--model", tmp_path / "none", output=output, status=1)
    assert path.read_text() == "mine"
    assert len(batch(ROWS, *TABLE, "--overwrite", output=output)) == 8
    assert len(batch("text\nnew\n", *TABLE, "--overwrite", output=output)) == 1


def test_a_job_answers_the_file_that_it_began_with(batch, tmp_path, monkeypatch):
    whole, begin = batch(ROWS, *TABLE, output="whole.jsonl"), LocalRunner.begin

    def save_again(*arguments):
        (tmp_path / "in.csv").write_text("text\nother\n")
        return begin(*arguments)

    monkeypatch.setattr(LocalRunner, "begin", save_again)
    assert batch(ROWS, *TABLE) == whole


@pytest.mark.parametrize(("weights", "warns"), [("bf16", True), ("int8", False)])
def test_another_instruction_set_is_named_where_it_matters(batch, caplog, weights, warns):
    batch(ROWS, *TABLE, "--weights", weights, "--limit", 1)
    assert "instruction set" not in caplog.text
    batch(ROWS, *TABLE, "--weights", weights, "--isa", "portable")
    assert ("another instruction set" in caplog.text) == warns


def test_numbers_pass_through_as_they_were_spelled(batch, tmp_path):
    own = '{"text": "ok", "a": NaN, "b": [1e400, {"c": 12345678901234567890.10}], "d": 0.5'
    batch(own + "}\n", *TABLE, name="in.jsonl")
    assert (tmp_path / "out.jsonl").read_text().startswith(own)
    (row,) = batch(own + "}\n", *TABLE, name="in.jsonl", output="out.csv")
    assert [row[key] for key in "abd"] == ["NaN", '[1e400, {"c": 12345678901234567890.10}]', "0.5"]


def test_escaping_can_be_turned_off(batch):
    content = "text\n+44 20\n"
    assert batch(content, *TABLE, "--no-escape", output="out.csv")[0]["text"] == "+44 20"
    batch(content, *TABLE, output="out.csv", status=1)
    assert "another escaping" in batch.printed
    batch(content, *TABLE, "--no-escape", status=1)


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-16-le"])
def test_a_stated_encoding(batch, encoding):
    rows = batch("text\nПривет\n".encode(encoding), *TABLE, "--encoding", encoding)  # noqa: RUF001
    assert rows[0]["text"] == "Привет"


def test_a_wrong_encoding_is_named(batch):
    for name, named in [("klingon", "no encoding"), ("hex", "no encoding"), ("utf-16", "BOM")]:
        batch("text\nab\n".encode("utf-16-le"), *TABLE, "--encoding", name, status=1)
        assert named in batch.printed
    rows = batch(b"text\nok\ncaf\xe9\n", *TABLE, "--encoding", "utf8", status=3)
    assert not rows[0]["error"] and "not valid in the file's encoding" in rows[1]["error"]
