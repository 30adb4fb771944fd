import fcntl
import json
import os
import random
import resource
import signal
import subprocess
import sys

import pytest
from checkpoints import edited
from helpers import chairlift, command, eventually, greedy
from jobs import read
from servers import C, H

from chairlift import LLM, machine


def request(name, text="Hi", **body):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": H, "body": body})


TABLE = ["--prompt", "Say: {text}", "--max-tokens", 6]


def test_a_bad_row_fails_alone(batch, tiny):
    completion = {"custom_id": "c", "url": C, "body": {"prompt": ["a", "b"], "temperature": 0}}
    lines = [
        request("a", temperature=0),
        request("long", "x" * 9000),
        "{broken",
        "",
        "[1]",
        request("a"),
    ]
    rows = batch("\n".join([*lines, json.dumps(completion)]), name="in.jsonl", status=3)
    assert [row["custom_id"] for row in rows] == ["a", "long", None, None, None, "c"]
    assert "2 rows answered and 4 failed" in batch.printed
    assert rows[1]["response"]["status_code"] == 400
    assert rows[1]["response"]["body"]["error"]["message"].startswith("line 2: ")
    assert [row["error"]["line"] for row in rows[2:5]] == [3, 5, 6]
    with LLM(tiny) as llm:
        assert (
            rows[0]["response"]["body"]["choices"][0]["message"]["content"]
            == llm.chat("Hi", greedy(4))[0].text
        )
    assert len(rows[5]["response"]["body"]["choices"]) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", '\ufeffid,text\r\n1,"café, hot"\r\n\r\n,\r\n2,"two\r\nlines"'),
        ("in.csv", 'My export\n\nID;Text;\n1;café, hot;\n2;"two\nlines";\n'.encode("cp1252")),
        ("in.txt", 'sep=\t\nid\t TEXT \n1\tcafé, hot\n2\t"two\nlines"\n'.encode("utf-16")),
        ("in.csv", 'text\ncafé, hot\n"two\nlines"\n'),
        ("in.csv", 'Text\nid,text\n1,"café, hot"\n2,"two\nlines"\n'),
        ("in.jsonl", '{"Text": "caf\\u00e9, hot"}\r\n\r\n{"Text": "two\\nlines"}'),
    ],
)
def test_files_as_people_save_them(batch, name, content):
    clean = batch('id,text\n1,"café, hot"\n2,"two\nlines"\n', *TABLE, output="clean.jsonl")
    assert [row["answer"] for row in batch(content, *TABLE, name=name)] == [
        row["answer"] for row in clean
    ]


def test_broken_cells_are_named_and_swallow_no_neighbour(batch):
    content = 'id,text\n1,"open\n2,fine\n3,a,b\n4,\n5,"also é fine"\n6,'.encode()
    batch(content + b"\xff\n", *TABLE, status=1)
    assert "--encoding utf-8" in batch.printed
    rows = batch(content + b"\xff\n", *TABLE, "--encoding", "utf-8", status=3)
    assert [(row["line"], row["error"] is None) for row in rows] == [
        (line, line in (3, 6)) for line in range(2, 8)
    ]


def test_columns_are_kept_and_formulas_are_escaped(batch):
    flags = ["--prompt", '{text} as {"a": {"b": 1}} or {{text}}', "--max-tokens", 1]
    rows = batch("answer,text,=1+1\n-5,=cmd|' /C calc'!A0, @x()\n", *flags, output="out.csv")
    assert list(rows[0]) == [
        "answer",
        "text",
        "'=1+1",
        "model_answer",
        "finish_reason",
        "error",
        "line",
    ]
    assert [rows[0][key] for key in ("answer", "text", "'=1+1")] == [
        "-5",
        "'=cmd|' /C calc'!A0",
        "' @x()",
    ]
    assert "(3 in this run): --no-escape" in batch.out


def test_a_schema_holds_for_every_row_or_stops_the_job(batch, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["up", "down"]}')
    rows = batch("text\na\nb\nc\n", "--prompt", "{text}", "--schema", schema)
    assert {json.loads(row["answer"]) for row in rows} <= {"up", "down"}
    schema.write_text('{"$ref": "#/nowhere"}')
    batch("text\na\n", "--prompt", "{text}", "--schema", schema, output="other.jsonl", status=1)
    assert "nowhere" in batch.printed and not list(tmp_path.glob("other*"))


ROWS = "text\n" + "".join(f'"row\n{i}"\n' for i in range(12))


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_an_output_torn_anywhere_resumes_to_the_same_bytes(batch, tmp_path, output):
    batch(ROWS, *TABLE, output=output)
    whole = (tmp_path / output).read_bytes()
    for cut in [0, 3, len(whole) - 1, len(whole), *random.Random(0).sample(range(len(whole)), 20)]:
        (tmp_path / output).write_bytes(whole[:cut])
        batch(ROWS, *TABLE, "--slots", 3, output=output)
        assert (tmp_path / output).read_bytes() == whole


def test_a_job_keeps_its_context_when_free_memory_changes(batch, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 102 * 2**20)
    whole = batch(ROWS, *TABLE, "--weights", "float32")
    assert json.loads((tmp_path / "out.jsonl.job").read_text())["max_model_len"] < 1024
    os.truncate(tmp_path / "out.jsonl", 200)
    monkeypatch.undo()
    assert batch(ROWS, *TABLE) == whole


def test_a_rows_own_setting_wins_under_any_name(batch):
    rows = [request("a", max_tokens=None, n_predict=5, seed=-1), request("b", max_tokens=None)]
    flags = ["--max-tokens", 1, "--ignore-eos"]
    first, again = (
        batch("\n".join(rows), *flags, name="i.jsonl", output=o) for o in ("a.jsonl", "b.jsonl")
    )
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in first] == [5, 1]
    assert first[0]["response"]["body"]["choices"] == again[0]["response"]["body"]["choices"]


def test_refusals(batch, tiny, tmp_path, monkeypatch):
    def refused(reason, content, *flags, **options):
        batch(content, *flags, status=1, **options)
        assert reason in batch.printed and (tmp_path / "out.jsonl").read_bytes() == before

    batch(ROWS, *TABLE)
    before = (tmp_path / "out.jsonl").read_bytes()
    refused("another input", ROWS + "more\n", *TABLE)
    refused("another sampling", ROWS, *TABLE, "--temperature", 0)
    refused("another precision", ROWS, *TABLE, "--weights", "int8")
    refused(
        "another model", ROWS, *TABLE, "--model", edited(tiny, tmp_path / "m", rms_norm_eps=0.1)
    )
    refused("another max_model_len", ROWS, *TABLE, "--kv-cache-tokens", 64)
    refused("a column for each of text", "id,review\n1,hello\n2,text\n3,bye\n", *TABLE)
    refused("no rows", "text\n", *TABLE)
    refused("no folder", ROWS, *TABLE, output="nowhere/out.csv")
    refused("is the input", ROWS, *TABLE, "--record", tmp_path / "in.csv")
    refused("is the input", ROWS, *TABLE, output="in.csv")
    refused("is the input", ROWS, *TABLE, name="rows.csv.job", output="rows.csv")
    (tmp_path / "link.csv").hardlink_to(tmp_path / "in.csv")
    refused("is the input", ROWS, *TABLE, output="link.csv")
    refused("a column for each of label", ROWS, "--prompt", "{label}")
    refused("--prompt", ROWS)
    refused("--served-model-name", request("a", model="gpt-4o"), name="in.jsonl")
    (tmp_path / "notes.jsonl").write_text("mine")
    refused("not the output of a job", ROWS, *TABLE, output="notes.jsonl")
    assert (tmp_path / "notes.jsonl").read_text() == "mine" and not (
        tmp_path / "notes.jsonl.job"
    ).exists()
    (tmp_path / "new.jsonl.job").write_text("mine")
    refused("not the output of a job", ROWS, *TABLE, output="new.jsonl")
    assert (tmp_path / "new.jsonl.job").read_text() == "mine"
    with monkeypatch.context() as patch:
        patch.setenv("CHAIRLIFT_RECORD", str(tmp_path / "in.csv"))
        refused("is the input", ROWS, *TABLE)
    with (tmp_path / "out.jsonl.job").open() as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX)
        refused("another job", ROWS, *TABLE)


def many(tmp_path, count):
    source = tmp_path / f"{count}.jsonl"
    source.write_text("".join(request(f"r{i}", str(i), max_tokens=2) + "\n" for i in range(count)))
    return source


def choices(path):
    return [(row["custom_id"], row["response"]["body"]["choices"]) for row in read(path)]


@pytest.mark.slow
def test_ten_kills_and_a_full_disk_change_nothing(tiny, tmp_path):
    count = 3000
    source, broken, unbroken = many(tmp_path, count), tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    chairlift("batch", source, "--model", tiny, "-o", unbroken)
    flags, size, rng = (
        ["batch", source, "--model", tiny, "-o", broken],
        unbroken.stat().st_size,
        random.Random(0),
    )

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 3, size // 3))

    assert "rows are safe" in chairlift(*flags, status=1, preexec_fn=small_disk).stderr
    for goal in sorted(rng.randrange(size // 3, size * 3 // 4) for _ in range(10)):
        goal = max(goal, broken.stat().st_size)
        with subprocess.Popen(command(*flags), stderr=subprocess.DEVNULL) as process:
            eventually(lambda goal=goal: broken.stat().st_size > goal or process.poll() is not None)
            process.send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT]))
        assert process.returncode, "the job ended before it was stopped"
    assert json.loads(chairlift(*flags, "--json").stdout)["resumed"] > count / 3
    assert choices(broken) == choices(unbroken) and len(choices(broken)) == count


PEAK = """
import re, sys
from chairlift.cli import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")  # noqa: PTH110
def test_memory_is_flat(tiny, tmp_path):
    def peak(count):
        flags = ["batch", many(tmp_path, count), "--model", tiny, "-o", tmp_path / f"{count}.out"]
        return int(subprocess.check_output([sys.executable, "-c", PEAK, *flags]).split()[-1])

    small, large = peak(6_000), peak(60_000)
    print(f"peak KiB: {small} and {large}")
    assert large < 1.1 * small
