import json
import os
import re
import signal
import subprocess
import sys

import pytest
from checkpoints import SMOL
from helpers import chairlift, command, in_process

from chairlift.cli.demo import PROMPTS, next_steps
from chairlift.config import default_model


def generate(tiny, *flags, run=in_process, **options):
    done = run("generate", "--model", tiny, "--max-tokens", 4, "--json", *flags, **options)
    return json.loads(done.stdout)


def prompts_of(report):
    return [result["prompt_token_ids"] for result in report["results"]]


@pytest.mark.usefixtures("fitted_smol")
def test_the_built_in_set():
    done = chairlift("generate", "--model", SMOL, "--max-tokens", 24)
    assert "Paris" in done.stdout and done.stdout.count("\n[") == 14
    for figure in ("tokens/s", "of 5 slots", "first token", "longest decode gap", "threads"):
        assert figure in done.stderr
    steps = dict(re.findall(r"\| (static|continuous) +\| \S+ +\| (\d+)", done.stderr))
    assert int(steps["continuous"]) < int(steps["static"]) and "were the same" in done.stderr
    (line,) = (line for line in done.stderr.splitlines() if " simulate " in line)
    assert "slot 2" in subprocess.check_output(line, shell=True, text=True)


@pytest.mark.parametrize(
    ("config", "flags", "greedy"),
    [
        ({}, [], True),
        ({}, ["--seed", 1], False),
        ({}, ["--top-p", 0.99], False),
        ({"temperature": 1.5}, [], False),
    ],
)
def test_it_is_greedy_unless_the_model_or_the_user_chose(stored, config, flags, greedy):
    model = stored("llama3")
    (model / "generation_config.json").write_text(json.dumps(config))
    answers, expected = (
        [result["choices"] for result in generate(model, *"abcdefgh", *more)["results"]]
        for more in (flags, ["--temperature", 0])
    )
    assert (answers == expected) == greedy


def test_a_model_given_as_a_prompt_is_pointed_out(tiny):
    done = chairlift("generate", "--model", tiny, "--max-tokens", 1, "--raw", tiny)
    assert "a model goes after --model" in done.stderr


def test_the_next_steps_keep_to_a_chosen_model():
    assert "--model" not in next_steps(default_model())
    assert re.findall(r"(\w+) --model 'my model'", next_steps("my model")) == ["chat", "serve"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", b"\xef\xbb\xbfcaf\xc3\xa9\r\n\r\nb"),
        ("p.txt", "café\nb\n".encode("utf-16")),
        ("p.txt", "café\rb\r".encode("cp1252")),
        ("p.JSONL", b'"caf\\u00e9"\n\n{"Prompt": "b"}\n'),
    ],
)
def test_files_read_like_arguments(tiny, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert prompts_of(generate(tiny, "-f", tmp_path / name)) == prompts_of(
        generate(tiny, "café", "b")
    )


@pytest.mark.parametrize(("variable", "slots"), [("3", 3), ("", 5)])
def test_the_built_in_set_takes_its_slots_from_the_environment(tiny, variable, slots):
    env = os.environ | {"CHAIRLIFT_SLOTS": variable}
    report = generate(tiny, "--raw", run=chairlift, env=env, status=1)
    assert report["summary"]["slots"] == slots
    failed = [result["index"] for result in report["results"] if result["error"]]
    assert failed == [PROMPTS.index(max(PROMPTS, key=len))]  # too long for this model's context


def test_standard_input_and_raw(tiny):
    report = generate(tiny, "--raw", run=chairlift, stdin="abc\nd\n")
    assert list(map(len, prompts_of(report))) == [3, 1]


def test_a_bad_prompt_loses_no_other(tiny):
    report = generate(tiny, "good", "", "x" * 2000, status=1)
    assert [result["error"] is None for result in report["results"]] == [True, False, False]


@pytest.mark.parametrize(
    ("flags", "status", "named"),
    [
        (["--model", "./nowhere"], 1, "no folder"),
        (["--top-p", "7"], 2, "--top-p: it must be a number from 0 to 1"),
        (["--slots", "none"], 2, "--slots"),
        (["-f", "missing.txt"], 1, "missing.txt"),
    ],
)
def test_a_mistake_gets_one_line(flags, status, named):
    (line,) = chairlift("generate", "hi", *flags, status=status).stderr.splitlines()
    assert named in line


@pytest.mark.usefixtures("fitted_smol")
def test_ctrl_c_keeps_what_has_finished():
    flags = [
        "generate",
        "--model",
        SMOL,
        "--raw",
        "--ignore-eos",
        "--max-tokens",
        2,
        "a",
        " b" * 8000,
    ]
    with subprocess.Popen(
        command(*flags), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"[1] a\n"
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert process.returncode == 130 and b"Traceback" not in errors


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "chairlift", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_loads_nothing_heavy():
    loaded = imported_by("--help")
    assert "chairlift.cli" in loaded
    assert not {"numpy", "tokenizers", "starlette", "pydantic", "rich", "torch"} & loaded


def test_a_command_loads_nothing_of_the_others():
    loaded = imported_by("simulate", "--lengths", "2,1")
    assert "numpy" in loaded and not {"chairlift.models", "starlette", "rich"} & loaded
