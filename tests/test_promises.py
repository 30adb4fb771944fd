"""What has been released stays: names, flags, routes and stored files. Only ever add to these."""

import argparse
import csv
import inspect
import json
import shutil
from contextlib import closing
from dataclasses import fields

import pytest
from apis import prepare_rows_here
from checkpoints import SMOL
from helpers import SAMPLES

import chairlift
from chairlift import OptionError
from chairlift.batch.journal import Journal
from chairlift.batch.layouts import BatchLines, CsvColumns
from chairlift.batch.manifest import Manifest
from chairlift.cli import build_parser, main
from chairlift.config import ENGINE_OPTIONS
from chairlift.loading.profile import Profile
from chairlift.simulate.timeline import Timeline
from chairlift.simulate.traces import read_trace


def members(thing):
    if not inspect.isclass(thing):
        return list(inspect.signature(thing).parameters)
    names = [name for name in dir(thing) if name[0] != "_" and not hasattr(Exception, name)]
    names += (
        [field.name for field in fields(thing)] if hasattr(thing, "__dataclass_fields__") else []
    )
    methods = {n: getattr(thing, n) for n in names if inspect.isfunction(getattr(thing, n, None))}
    return names + [f"{n}({p})" for n, method in methods.items() for p in members(method)[1:]]


def flags(parser, path="chairlift"):
    found = {path: [name for action in parser._actions for name in action.option_strings]}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= flags(inner, f"{path} {name}")
    return found


def interface(routes):
    found = {name: members(getattr(chairlift, name)) for name in chairlift.__all__}
    found |= flags(build_parser()) | {"options": list(ENGINE_OPTIONS), "routes": list(routes)}
    return found


def test_the_names_that_the_manual_shows_are_all_there(server):
    pinned = json.loads((SAMPLES / "interface.json").read_text())
    found = interface(server.http.get("/openapi.json").json()["paths"])
    assert found.keys() == pinned.keys()  # so a new export or command is pinned too
    gone = {key: set(names.split()) - set(found[key]) for key, names in pinned.items()}
    assert {key: names for key, names in gone.items() if names} == {}


def test_stored_profiles_and_records_open():
    for version in (1, 2):
        stored = json.loads((path := SAMPLES / f"profile-{version}.json").read_text())
        kept = json.loads(Profile.load(path).as_json())
        assert kept["costs"] == {"experts": 0, "routed": 0, "state": 0} | stored.pop("costs")
        assert kept == kept | stored | {"version": 2}
    assert [request[1:3] for request in read_trace(SAMPLES / "record-1.jsonl").requests] == [
        (9, 3)
    ] * 2
    assert len(Timeline(SAMPLES / "record-1.jsonl", 0, 1e9).steps) == 3


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("job-1.jsonl", BatchLines()),
        ("job-1.csv", CsvColumns(["text"], ["answer", "finish_reason"])),
    ],
)
def test_stored_jobs_resume(tmp_path, name, layout):
    for file in (name, f"{name}.job"):
        shutil.copy(SAMPLES / file, tmp_path)
    with closing(Manifest(tmp_path / name, tmp_path / name)) as manifest:
        manifest.check({"seed": 0, "escaping": True, "set of labels": None})
    journal = Journal(tmp_path / name, layout)
    journal.close()
    assert (journal.written, journal.failed) == (2, 1)
    assert (tmp_path / name).read_bytes() == (SAMPLES / name).read_bytes()


def test_a_newer_version_is_refused_by_name(tmp_path):
    content = json.loads((SAMPLES / "profile-1.json").read_text()) | {"version": 99}
    (tmp_path / "p.json").write_text(json.dumps(content))
    with pytest.raises(OptionError, match="version 99"):
        Profile.load(tmp_path / "p.json")


def resumed(tmp_path, name, *flags, **recorded):
    shutil.copy(SAMPLES / name, output := tmp_path / name)
    manifest = json.loads((SAMPLES / f"{name}.job").read_text())
    manifest["sampling"] |= recorded
    (tmp_path / f"{name}.job").write_text(json.dumps(manifest, indent=1))
    flags = [SAMPLES / "countries.csv", "-o", output, "--model", SMOL, *flags]
    assert main(["batch", *map(str, flags)]) == 0
    assert output.read_bytes().startswith((SAMPLES / name).read_bytes())
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [row["country"] for row in rows] == ["France", "Japan", "Peru", "Kenya"]
    return rows


CAPITALS = ["--prompt", "Name the capital of {country}.", "--temperature", 0]


@pytest.mark.usefixtures("fitted_smol")
def test_a_job_of_version_1_gains_no_columns_for_its_fields(tmp_path):
    schema = {"type": "object", "properties": {"city": {"const": "Lima"}}, "required": ["city"]}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    flags = [*CAPITALS, "--max-tokens", 99, "--schema", path]
    rows = resumed(tmp_path, "half-done-1.csv", *flags, max_tokens=99, response_format=form)
    assert [*rows[2]] == ["country", "answer", "finish_reason", "error", "line"]
    assert json.loads(rows[2]["answer"])["city"] == "Lima"


@pytest.mark.usefixtures("fitted_smol")
def test_a_half_labelled_job_is_finished_as_it_would_have_been(tmp_path):
    """If the prompt or the scores change, so must `method.VERSION`."""
    flags = ["--prompt", "Where is {country}?", "--labels", "Africa,Asia,Europe,South America"]
    rows = resumed(tmp_path, "half-done-2.csv", *flags)
    assert [row["answer"] for row in rows[2:]] == ["South America", "Africa"]
    confidences = [float(row["confidence"]) for row in rows[2:]]
    assert confidences == pytest.approx([0.8177, 0.798], abs=0.02)
    assert "method of labelling" not in (tmp_path / "half-done-2.csv.job").read_text()


@pytest.mark.usefixtures("fitted_smol")
def test_a_half_finished_job_is_finished(tmp_path, caplog):
    """Its manifest pins the model's fingerprint: another one would strand every stored job."""
    rows = resumed(tmp_path, "half-done-1.csv", *CAPITALS, "--max-tokens", 10)
    assert "Lima" in rows[2]["answer"] and "other arithmetic" in caplog.text


ONE_THREAD = ["--threads", "1"]


def finished(tmp_path, monkeypatch, name, *flags, status=0):
    """The released code began these jobs. Returns the rows that this code adds."""
    shutil.copytree(SAMPLES / "jobs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    begun = (tmp_path / name).read_bytes()
    for _ in range(2):  # the manifest still holds after this code has written to it
        (tmp_path / name).write_bytes(begun)
        assert main(["batch", *flags, "-o", name, "--model", SMOL]) == status
    whole = (tmp_path / name).read_bytes()
    assert whole.startswith(begun)
    return list(csv.reader(whole.removeprefix(begun).decode().splitlines()))


@pytest.mark.slow
def test_a_job_of_version_2_keeps_its_encoding_rows_and_escaping(tmp_path, monkeypatch):
    flags = ["--prompt", "{text}", "--labels", "cyrillic-labels.txt", *ONE_THREAD]
    rows = finished(
        tmp_path, monkeypatch, "half-done-2-cyrillic.csv", "cyrillic.csv", *flags, status=3
    )
    assert [row[:3] for row in rows] == [["4", "Ïëîõî", "'-.5"], ["5", "Ïðèâåò", "c"]]
    assert rows[0][3] in ("õîðîøî", "ïëîõî") and "it has 4 cells" in rows[1][-2]


@pytest.mark.slow
def test_a_job_of_version_2_keeps_its_sheet_columns_and_thinking(tmp_path, monkeypatch):
    bodies = prepare_rows_here(monkeypatch)
    flags = ["--prompt", "{text} {share}", "--fields", "up:bool", *ONE_THREAD]
    rows = finished(
        tmp_path, monkeypatch, "half-done-2-shares.csv", "shares.xlsx", *flags, status=3
    )
    assert [(*row[:2], len(row)) for row in rows] == [("Down", "0.5", 7), ("Flat", "0.1", 7)]
    assert bodies[-1]["messages"][-1]["content"] == "Flat 0.1"
    assert "chat_template_kwargs" not in bodies[-1]


@pytest.mark.slow
def test_a_job_of_version_1_keeps_its_encoding(tmp_path, monkeypatch):
    flags = ["stray-byte.csv", "--prompt", "{text}", "--max-tokens", "2", "--backend", "reference"]
    rows = finished(tmp_path, monkeypatch, "half-done-1-stray-byte.csv", *flags, status=3)
    assert "not valid in the file's encoding" in rows[0][-2] and rows[1][0] == "Très bon"


@pytest.mark.parametrize(
    ("precision", "warns"), [("float32", False), ("bf16", False), ("int4", True)]
)
def test_a_half_done_job_keeps_its_precision(tiny, tmp_path, caplog, precision, warns):
    """Before int7 was the default, a job with no flags ran on the checkpoint's own floats."""
    output, manifest = tmp_path / "out.csv", tmp_path / "out.csv.job"
    flags = [SAMPLES / "countries.csv", "-o", output, "--model", tiny, *CAPITALS, "--max-tokens", 3]
    assert main(["batch", *map(str, flags), "--weights", precision, "--limit", "2"]) == 0
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"arithmetic": 2}, indent=1))
    assert main(["batch", *map(str, flags)]) == 0
    assert json.loads(manifest.read_text())["precision"] == precision
    assert ("other arithmetic" in caplog.text) == warns
    assert len(list(csv.reader(output.open(newline="", encoding="utf-8-sig")))) == 5
