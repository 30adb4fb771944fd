import random
import runpy
import subprocess
import sys

import pytest
from checkpoints import SMOL
from helpers import ROOT

from chairlift import batch_generate

TEXTBOOK = ROOT / "examples" / "textbook.py"
textbook = runpy.run_path(str(TEXTBOOK))


def conversations(questions):
    return [[{"role": "user", "content": question}] for question in questions]


@pytest.fixture(autouse=True)
def as_precise_as_numpy(monkeypatch):
    monkeypatch.setenv("CHAIRLIFT_WEIGHTS", "float32")


@pytest.mark.parametrize("seed", range(4))
def test_the_textbook_loop_is_batch_generates_schedule(variant, seed):
    rng, folder = random.Random(seed), variant(["llama3", "granitemoe"][seed % 2])[0]
    prompts = conversations("x" * length for length in [281, *rng.choices(range(230, 282), k=6)])
    settings = {"batch_size": 1 + seed, "max_seq_len": 300, "prefill_step": rng.choice([40, 300])}
    answers = textbook["generate"](folder, prompts, **settings)
    assert answers == batch_generate(folder, prompts, **settings)


@pytest.mark.slow
def test_the_textbook_loop_answers_with_a_real_model():
    lines = subprocess.check_output([sys.executable, TEXTBOOK], text=True).splitlines()
    prompts = conversations(textbook["QUESTIONS"])
    expected = batch_generate(SMOL, prompts, batch_size=3, max_seq_len=80, prefill_step=32)
    assert lines[-5:] == [f"{index}: {text!r}" for index, text in expected]
    assert lines[0].startswith("step  1: prefill request 0, tokens 1 to 32 of ")
    assert lines[2] == "step  3: decode 0 . ." and lines[-6].startswith("longest decode gap: ")


@pytest.mark.usefixtures("fitted_smol")
def test_a_question_is_answered_from_a_folder(tmp_path):
    facts = {
        "lift.md": "The Zirbel chairlift opens at 7:45.\n\nIts seats are heated.",
        "pool.txt": "The swimming pool closes at 9 in the evening.",
        "long.md": (ROOT / "LICENSE").read_text(),
    }
    for name, text in facts.items():
        (tmp_path / name).write_text(text)
    ask = runpy.run_path(str(ROOT / "examples" / "ask.py"))["ask"]
    answer, sources = ask(tmp_path, "When does the Zirbel chairlift open?", SMOL)
    assert "7:45" in answer and sources[0].name == "lift.md"
