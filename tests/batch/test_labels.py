import io
import json
import re
import shlex

import pytest
from helpers import ROOT
from jobs import FORMATS, read

from chairlift import LLM
from chairlift.batch.accuracy import accuracy
from chairlift.batch.layouts import Written
from chairlift.cli import main
from chairlift.files.table import Row

TEXTS = [f"row {i} " * (i + 1) for i in range(5)]
ROWS = "text,truth\n" + "".join(f"{text},Very Good\n" for text in TEXTS) + ",+1\n"
LABELS = ["--prompt", "{text}", "--labels", "very_good, +1,-1"]


@pytest.fixture(scope="module")
def expected(tiny):
    with LLM(tiny, threads=1) as llm:
        found = llm.classify(map(str.strip, TEXTS), ["very_good", "+1", "-1"])
    return [(each.label, round(each.probabilities[each.label], 4)) for each in found]


@pytest.mark.parametrize("output", FORMATS)
def test_a_trial_and_then_the_rest_get_the_librarys_labels(batch, expected, output):
    assert len(batch(ROWS, *LABELS, "--limit", 2, output=output)) == 2
    assert "without --limit for the other 4 rows, in about" in batch.out
    rows = batch(ROWS, *LABELS, "--truth", "TRUTH", "--json", output=output, status=3)
    assert [*rows[0]] == ["text", "truth", "answer", "confidence", "error", "line"]
    assert [(row["answer"], float(row["confidence"])) for row in rows[:5]] == expected
    assert rows[5]["error"] == "line 7: it has nothing in text"
    tally, answers = json.loads(batch.out), [label for label, _ in expected]
    assert tally["resumed"] == 2 and tally["first_prompt"].endswith("<assistant>")
    assert tally["labels"] == {name: answers.count(name) for name in ("very_good", "+1", "-1")}
    assert tally["accuracy"]["rows"] == 5
    assert tally["accuracy"]["right"] == answers.count("very_good")


def test_labels_descriptions_and_examples_reach_the_prompt(batch, tmp_path):
    (labels := tmp_path / "labels.csv").write_text(
        "Label;Description\nup_town;nice, really\ndown;\n"
    )
    (examples := tmp_path / "shown.csv").write_text("text,label\nx,Up Town\ny,up_town\nz,DOWN\n")
    flags = ["--prompt", "Say: {text}", "--examples", examples, "--json"]
    batch("text\na\n", *flags, "--labels", labels, "--describe", "down", "bad", "--system", "Mine")
    prompt = json.loads(batch.out)["first_prompt"]
    assert "\nMine\n" in prompt and "- up town: nice, really\n- down: bad" in prompt
    assert re.findall(r"Say: (.)\W*<assistant>([a-z ]*)", prompt) == [
        ("x", "up town"),
        ("z", "down"),
        ("y", "up town"),
        ("a", ""),
    ]
    batch("text\na\n", *flags, "--labels", labels, status=1)
    assert "another system prompt and set of labels" in batch.printed
    batch("text\na\n", *flags, "--overwrite")
    assert [*json.loads(batch.out)["labels"]] == ["Up Town", "up_town", "DOWN"]


def test_a_job_resumes_with_a_list_of_labels_that_is_too_long_for_a_file_name(batch):
    flags = "--prompt", "{text}", "--labels", ",".join(letter * 50 for letter in "好坏")
    assert batch("text\na\n", *flags) == batch("text\na\n", *flags)


def test_files_of_labels_and_examples_are_not_cut_short_at_their_limits(
    batch, tmp_path, monkeypatch
):
    (labels := tmp_path / "labels.txt").write_text("\n".join(map(str, range(1025))))
    batch(ROWS, "--prompt", "{text}", "--labels", labels, status=1)
    assert "from 2 to 1,024 labels" in batch.printed
    (examples := tmp_path / "shown.csv").write_text("text,label\n" + "a,+1\n" * 4)
    monkeypatch.setattr("chairlift.batch.labels.MAX_EXAMPLES", 3)
    batch(ROWS, *LABELS, "--examples", examples, status=1)
    assert "more than 3 examples" in batch.printed


def test_the_report_counts_what_it_says():
    cases = [
        ("a", "a", 0.95),
        ("\uff21.", "a", 0.9),
        ("a", "b", 0.55),
        ("b", "a", 0.5),
        ("a", "b", 0.9),
    ]
    cases += [("", "a", 1), ("c", "a", 1), ("a", None, None)]
    done = [
        (Row(1, {"t": truth}), Written(1, not label, {"answer": label, "confidence": confidence}))
        for truth, label, confidence in cases
    ]
    found = accuracy(done, "t", ["a", "b"])
    assert (found.rows, found.right, found.foreign, found.first_foreign) == (5, 2, 1, "c")
    assert (found.score, found.majority, found.baseline, found.mean_recall) == (0.4, "a", 0.8, 0.25)
    assert [tuple(row.values()) for row in found.by_label] == [("a", 4, 0.5, 2 / 3), ("b", 1, 0, 0)]
    assert [tuple(row.values()) for row in found.confusions] == [("a", "b", 2), ("b", "a", 1)]
    assert [tuple(row.values()) for row in found.by_confidence] == [
        (0.5, 5, 1.0, 2 / 5),
        (0.9, 3, 0.6, 2 / 3),
        (0.95, 1, 0.2, 1.0),
    ]


def test_the_report_of_several_labels_a_row_has_their_f1():
    cases = [("a; b", '["a"]'), ('["A"]', ["a", "c"]), ("", []), ("['b', 'a']", ["a", "b"])]
    cases += [("a, z", ["a"])]
    done = [(Row(1, {"t": truth}), Written(1, False, {"answer": x})) for truth, x in cases]
    found = accuracy(done, "t", ["a", "b", "c"], multi_label=True)
    assert (found.rows, found.right, found.foreign) == (4, 2, 1)
    assert (found.score, found.baseline) == (2 * 4 / (5 + 5), 2 * 3 / (5 + 4))


@pytest.mark.parametrize("wrong", [0, 1])
def test_the_report_says_when_guessing_would_do_as_well(batch, wrong):
    flags = "--prompt", "{text}", "--labels", "up,down", "--priors", "up=1e9,down=1"
    batch("text,t\na,up\nb,up\n" + "c,down\n" * wrong, *flags, "--truth", "t")
    assert f"Always answering 'up' would get {'66.7' if wrong else '100.0'}%" in batch.out
    assert ("no better than guessing" in batch.out) == wrong


@pytest.mark.parametrize("priors", ["Very Good=50%, -1=20%, +1=30%", "5,3,2"])
def test_priors_are_recorded_and_may_not_change(batch, priors):
    batch("text\na\n", *LABELS, "--priors", priors, "--json")
    assert json.loads(batch.out)["method"]["shares"] == {"very_good": 0.5, "+1": 0.3, "-1": 0.2}
    batch("text\na\n", *LABELS, "--priors", "equal", status=1)
    assert "another --priors" in batch.printed


def test_the_time_is_the_whole_commands(batch):
    batch("text\na\n", *LABELS, "--json")
    assert json.loads(batch.out)["seconds"] > json.loads(batch.out)["row_seconds"] > 0


def test_labels_print_on_a_terminal_without_their_letters(batch, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    batch("text\na\n", "--prompt", "{text}", "--labels", "café,tea")
    assert b"caf\\xe9" in terminal.buffer.getvalue()


@pytest.mark.slow
def test_the_report_is_printed_and_drawn(batch, tmp_path):
    batch(ROWS, *LABELS, "--truth", "truth", "--plot", tmp_path / "plot.svg", status=3)
    headline = re.search(r"Accuracy .* right of 5 rows", batch.out)[0]
    assert "| confidence from |" in batch.out and headline in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--labels", "a,b"], "--labels goes with --prompt"),
        ([*LABELS[:2], "--labels", "a"], "a list such as yes,no, or a file"),
        ([*LABELS[:2], "--labels", "a,"], "from 2 to 1,024"),
        ([*LABELS[:2], "--labels", "a,b,a"], "'a' twice"),
        ([*LABELS[:2], "--truth", "truth"], "--truth goes with --labels"),
        ([*LABELS, "--temperature", 0], "leave out --temperature"),
        ([*LABELS, "--fields", "a"], "leave out --fields"),
        ([*LABELS, "--thinking", "on"], "labels are scored with no thinking"),
        ([*LABELS, "--describe", "c", "d"], "not one of the labels"),
        ([*LABELS, "--priors", "1,2"], "just the 3 numbers"),
        ([*LABELS, "--priors", "very_good=1,+1=2"], "no share for '-1'"),
        ([*LABELS, "--priors", "very_good=1,Very Good=2"], "'very_good' twice"),
        ([*LABELS, "--priors", "1,0,2"], "must be a number above 0"),
        ([*LABELS, "--priors", "equal", "--multi-label"], "not for --multi-label"),
        ([*LABELS[:2], "--multi-label"], "--multi-label goes with --labels"),
        ([*LABELS, "--truth", "gold"], "no column 'gold'"),
        ([*LABELS, "--truth", "text"], "shows the model"),
        ([*LABELS, "--examples", "shown.csv"], "shown.csv, line 3: its label 'meh' is not one"),
        ([*LABELS, "--examples", "in.csv"], "a column for each of text, label"),
        ([*LABELS, "--examples", "out.jsonl", "--overwrite"], "is the input"),
        ([*LABELS, "--system", "x" * 2000], "with these labels and examples, the prompt is too"),
    ],
)
def test_refusals(batch, tmp_path, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shown.csv").write_text("text,label\na,+1\nb,meh\n")
    batch(ROWS, *flags, status=1)
    assert named in batch.printed and not list(tmp_path.glob("out*"))


@pytest.mark.slow
def test_the_manuals_first_example_gives_the_right_labels(tmp_path, monkeypatch):
    line = re.search(
        r"^./chairlift (batch examples/.*)$", (ROOT / "docs/batch.md").read_text(), re.M
    )
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(line[1])) == 0
    rows = read(tmp_path / "labelled.csv")
    assert len(rows) == 8 and [row["answer"] for row in rows] == [row["truth"] for row in rows]
