"""The exit status tells the truth, whatever happens to a row or to the output."""

import json
import os
import random
import shutil
import sys
import tempfile
from itertools import count

import pytest
from jobs import FORMATS, read
from openpyxl.worksheet import _writer

from chairlift.batch import job, journal, layouts, output, requests
from chairlift.batch.fields import Fields
from chairlift.batch.spec import JobSpec
from chairlift.batch.template import Template
from chairlift.files import workbook
from chairlift.labelling.language import LanguageScorer

ROWS = "text\n" + "".join(f"row {i}\n" for i in range(6))
TABLE = ["--prompt", "{text}", "--max-tokens", 2]
FIELDS = ["--prompt", "{text}", "--fields", "mood:up|down"]
LABELS = ["--prompt", "{text}", "--labels", "up,down"]


@pytest.mark.parametrize("failing", [0, 3], ids=["first", "later"])
@pytest.mark.parametrize(
    ("owner", "stage", "flags"),
    [
        (Template, "fill", TABLE),
        (JobSpec, "complete", TABLE),
        (requests, "prepare_row", TABLE),
        (LanguageScorer, "encode", LABELS),
        (layouts, "as_text", TABLE),
    ],
)
def test_a_fault_in_one_row_fails_it_alone(batch, monkeypatch, owner, stage, flags, failing):
    whole, original = batch(ROWS, *flags, output="whole.csv"), getattr(owner, stage)

    def faulty(*arguments, **named):
        if f"row {failing}" in repr(arguments):
            raise IndexError("injected")
        return original(*arguments, **named)

    monkeypatch.setattr(owner, stage, faulty)
    rows = batch(ROWS, *flags, output="out.csv", status=3)
    assert "injected" in rows.pop(failing)["error"]
    assert rows == whole[:failing] + whole[failing + 1 :]


def test_a_fault_in_reading_an_answer_fails_its_row_until_a_retry(batch, monkeypatch):
    cells, calls = Fields.cells, count()
    with monkeypatch.context() as patch:
        patch.setattr(Fields, "cells", lambda *given: cells(*given) if next(calls) else [][0])
        rows = batch(ROWS, *FIELDS, status=3)
    (error,) = filter(None, (row["error"] for row in rows))
    assert "an unexpected IndexError" in error and len(rows) == 6
    assert all(row["mood"] for row in batch(ROWS, *FIELDS, "--retry-failed"))


def test_an_answer_that_breaks_its_schema_fails_alone(batch):
    def line(name, pattern):
        body = {"prompt": "Hi", "guided_json": {"type": "string", "pattern": pattern}}
        return json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}) + "\n"

    content = line("a", "^ab$") + line("b", "^ab(?<!ab)$") + line("c", "^ab$")
    rows = [row["response"] for row in batch(content, name="in.jsonl", status=3)]
    assert [row["status_code"] == 200 for row in rows] == [True, False, True]
    assert "breaks pattern" in rows[1]["body"]["error"]["message"]


def test_a_fault_in_making_a_workbook_fails_its_row_alone(batch, monkeypatch):
    is_native = workbook._is_native
    monkeypatch.setattr(workbook, "_is_native", lambda v: [][0] if v == "row 1" else is_native(v))
    rows = batch(ROWS, *TABLE, output="out.xlsx", status=3)
    assert [bool(row["error"]) for row in rows] == [i == 1 for i in range(6)]


@pytest.mark.parametrize("name", FORMATS)
def test_odd_values_stop_no_format(batch, name):
    odd = ['"\\ud83d"', "1e400", "9" * 400, "[[1], 2, null]", '"\\u0000"', '{"\\udc00": {}}']
    lines = [f'{{"text": "a", "v": {value}, "\\ud83d": 1}}' for value in odd]
    assert len(batch("\n".join(lines), *TABLE, name="in.jsonl", output=name)) == len(odd)


def save_over(path):
    shutil.copy(path, copy := path.with_name("copy"))
    copy.replace(path)


def edit_in_place(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\0")


DISTURBANCES = {
    "delete": lambda path: path.unlink(),
    "rename": lambda path: path.rename(path.with_name("moved")),
    "save over": save_over,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "edit": edit_in_place,
}


def disturbed_run(run, path, disturb, moment):
    """Disturbs the file before that line of the job's code. Returns how many lines there were."""
    files, lines = {module.__file__ for module in (job, journal, output)}, count()
    is_over = False

    def trace(frame, event, _):
        nonlocal is_over
        is_over = is_over or frame.f_code is output.Output.verify.__code__  # the last look
        if frame.f_code.co_filename not in files:
            return None
        if event == "line" and not is_over and path.exists() and next(lines) == moment:
            disturb(path)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(before)
    return next(lines)


def disturb_at_random(batch, tmp_path, name, tries):
    rng, statuses = random.Random(name), []
    content = "text,note\na,1\nb,2\nc,3\n,4\n"  # the last row fails first, so the file is sorted
    whole = batch(content, *TABLE, output=name, status=3)

    def run():
        batch(content, *TABLE, output=name, status=None)
        statuses.append(batch.status)

    def clear():
        for each in tmp_path.glob("out*"):
            each.unlink()

    for path in sorted(set(tmp_path.glob("out*")) - set(tmp_path.glob("*.job"))):
        clear()
        lines = disturbed_run(run, path, None, -1)
        for how in [*DISTURBANCES] * tries:
            clear()
            disturbed_run(run, path, DISTURBANCES[how], moment := rng.randrange(lines))
            assert batch.status == 1 or read(tmp_path / name) == whole, (how, moment)
            if batch.status == 1 and how != "edit" and path.suffix not in (".xlsx", ".parquet"):
                batch(content, *TABLE, output=name, status=None)
                # A cut just before a write leaves half a row in the middle, as an edit might.
                refused = batch.status == 1 and "cannot be resumed" in batch.printed
                assert read(tmp_path / name) == whole if batch.status == 3 else refused, (
                    how,
                    moment,
                )
    assert 1 in statuses


def test_a_disturbed_output_is_whole_or_the_job_fails(batch, tmp_path):
    disturb_at_random(batch, tmp_path, "out.csv", 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_that_holds_for_every_format_at_many_moments(batch, tmp_path, name):
    disturb_at_random(batch, tmp_path, name, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("size", [1, 20_000])
def test_a_full_temporary_folder_is_named(batch, tmp_path, monkeypatch, size):
    (full := tmp_path / "full").symlink_to("/dev/full")
    content = f"text,note\na,{'x' * size}\n"
    with monkeypatch.context() as patch:
        patch.setattr(_writer, "create_temporary_file", lambda: str(full))
        batch(content, *TABLE, output="out.xlsx", status=1)
    assert tempfile.gettempdir() in batch.printed and "TMPDIR" in batch.printed
    assert len(batch(content, *TABLE, output="out.xlsx")) == 1
