"""A folder as a batch job's input."""

import json
import os

import pytest
from apis import prepare_rows_here
from drawings import photo, saved, scan, typeset
from helpers import greedy
from seeing import asking

from chairlift import LLM
from chairlift.batch import folder as folders
from chairlift.cli import main

FILES = {
    "a.jpg": saved(photo(90, 60), "JPEG"),
    "b broken.png": saved(photo(90, 60))[:200],
    "c.txt": "Café crème, près de l'hôtel".encode("cp1252"),
    "d.pdf": typeset("Total: 12.50"),
    "e.docx": b"PK\x03\x04",
    "f.pdf": b"%PDF-1.4",
    "g.txt": b"",
    "sub/scan.pdf": scan(photo(60, 90, 1), photo(60, 90, 2)),
    ".DS_Store": b"\0",
    "Thumbs.db": b"\0",
}
FAULTS = {
    "b broken.png": "is damaged",
    "e.docx": "zip file, and not text",
    "f.pdf": "is damaged",
    "g.txt": "is empty",
    "pipe": "not a regular file",
}


@pytest.fixture
def folder(tmp_path):
    (root := tmp_path / "in" / "sub").mkdir(parents=True)
    for name, data in FILES.items():
        (root.parent / name).write_bytes(data)
    os.mkfifo(root.parent / "pipe")
    return root.parent


def run(folder, model, *flags, status=3, output=None):
    output = output or folder / "out.jsonl"  # among the files, of which it must not become one
    assert main(["batch", *map(str, [folder, "-o", output, "--model", model, *flags])]) == status
    rows = output.read_text().splitlines() if output.exists() else ()
    return {row["name"]: row for row in map(json.loads, rows)}


def test_each_file_is_a_row_and_an_unreadable_one_fails_alone(
    folder, stored, monkeypatch, capsys, caplog
):
    prepare_rows_here(monkeypatch)
    model = stored("smolvlm")
    flags = ["--prompt", "{name}: {image}?", "--max-tokens", 6, "--temperature", 0]
    assert len(run(folder, model, *flags, "--limit", 3)) == 3
    assert "[9 image tokens]" in caplog.text
    rows = run(folder, model, *flags)
    assert [*rows] == sorted({*FILES, "pipe"} - {".DS_Store", "Thumbs.db"})
    for name, row in rows.items():
        assert FAULTS[name] in row["error"] if name in FAULTS else not row["error"]
    expected = {
        "a.jpg": asking("a.jpg: ", FILES["a.jpg"], "?"),
        "c.txt": "c.txt: Café crème, près de l'hôtel?",
        "d.pdf": "d.pdf: Total: 12.50?",
        "sub/scan.pdf": asking("sub/scan.pdf: ", FILES["sub/scan.pdf"], "?"),
    }
    with LLM(model) as llm:
        answers = [result.text for result in llm.chat([*expected.values()], greedy(6))]
    assert [rows[name]["answer"] for name in expected] == answers

    run(folder, model, *flags, "--max-image-tokens", 9, status=1)
    assert "another max_image_tokens" in capsys.readouterr().err
    (folder / "a.jpg").write_bytes(saved(photo(90, 60, 3), "JPEG"))
    run(folder, model, *flags, status=1)
    assert "another input" in capsys.readouterr().err


def test_a_file_that_is_done_is_not_parsed_again(tmp_path, tiny, monkeypatch):
    prepare_rows_here(monkeypatch)
    for name in "abc":
        (tmp_path / name).write_text(name)
    flags = ["--prompt", "{text}", "--max-tokens", 1, "--threads", 1]
    run(tmp_path, tiny, *flags, "--limit", 2, status=0)
    read = []
    monkeypatch.setattr(folders, "read_file", lambda path: read.append(path) or path.read_bytes())
    assert [*run(tmp_path, tiny, *flags, "--limit", 3, status=0)] == ["a", "b", "c"]
    assert [path.name for path in read] == ["a", "c"]  # the first is shown as the first prompt


def test_text_and_pictures_each_go_to_their_own_place(folder, stored, monkeypatch):
    bodies = prepare_rows_here(monkeypatch)
    run(folder, stored("smolvlm"), "--prompt", "<{image}|{text}>", "--max-tokens", 1, "--limit", 3)
    picture, _, text = (body["messages"][0]["content"] for body in bodies[-3:])
    assert [part.get("text") for part in picture] == ["<", None, "|>"]
    assert text == "<|Café crème, près de l'hôtel>"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--labels", "yes,no"], ["--max-tokens", 1]])
def test_work_on_text_alone_reads_pdfs_and_fails_pictures_by_name(folder, tiny, flags):
    rows = run(folder, tiny, "--prompt", "{text}", *flags)
    assert [name for name, row in rows.items() if not row["error"]] == ["c.txt", "d.pdf"]
    for name in ("a.jpg", "sub/scan.pdf"):
        assert "no text" in rows[name]["error"] or "only text" in rows[name]["error"]


def test_what_is_wrong_with_the_command_is_said_first(folder, capsys, monkeypatch):
    for flags, cause in [([], "needs --prompt"), (["--prompt", "{photo}"], "name, text, image")]:
        run(folder, "no/model", *flags, status=1)
        assert cause in capsys.readouterr().err
    monkeypatch.setattr(folders, "MAX_FILES", 3)
    run(folder, "no/model", "--prompt", "{text}", status=1)
    assert "over 3 files" in capsys.readouterr().err
