"""`chairlift check` tells a fault of the engine from a mistake of the model."""

import json

import pytest
from checkpoints import SMOL, edited

from chairlift import Choice
from chairlift.chat.tools.dialects.hermes import Hermes
from chairlift.check.symptoms import fault_in
from chairlift.cli import main
from chairlift.inputs.processor import InputProcessor
from chairlift.loading import describing
from chairlift.models.model import load_model
from chairlift.request import ToolCall

CALL = '{"name": "f", "arguments": {"a": 1}}'


def check(capsys, model, *flags):
    status = main(["check", str(model), "--json", *flags])
    report = json.loads(capsys.readouterr().out)
    assert status == min(report["faults"], 1)
    verdicts = {}
    for finding in report["findings"]:
        verdicts.setdefault(finding["verdict"], set()).add(finding["check"])
    return verdicts


@pytest.fixture(scope="module")
def tokenizer():
    return load_model(SMOL).tokenizer


@pytest.mark.parametrize(
    ("written", "choice", "named"),
    [
        ("a<|im_start|>user", Choice(text="auser"), "went on past <|im_start|>"),
        ("", Choice(text="</think>\nLima."), "the marker </think>"),
        ("", Choice(text="Lima.<|end|>"), "the marker <|end|>"),
        ("", Choice(text="</tool_call>", tool_calls=[ToolCall("f", {})]), "the marker"),
        ("", Choice(text=f"<tool_call>{CALL}</tool_call>"), "left as text"),
        ("", Choice(text=f"<|tool_call|>[{CALL}]"), "left as text"),
        ("", Choice(text='<function name="f"><param>1</param></function>'), "left as text"),
        ("", Choice(text='f[ARGS]{"a": 1}'), "left as text"),
        ("<think>21", Choice(reasoning="21", finish_reason="stop"), "left in the reasoning"),
        ("<think>a</think>", Choice(reasoning="a", finish_reason="stop"), None),
        ("", Choice(text=f"<tool_call>{CALL[:-1]}</tool_call>"), None),
        ("", Choice(text=f"<tool_call>{CALL.replace('f', 'g')}</tool_call>"), None),
        ("", Choice(text=f"You could send {CALL} to f."), None),
        ("", Choice(text=CALL), None),
        ("Oslo.", Choice(text="Oslo."), None),
    ],
)
def test_symptoms(tokenizer, written, choice, named):
    choice.token_ids = tokenizer.encode(written + "<|im_end|>")
    fault = fault_in(choice, tokenizer, ["f"])
    assert named in fault if named else fault is None


def test_an_embedder_is_checked_and_a_table_printed(encoder, capsys):
    assert main(["check", str(encoder("bert-mean")[0])]) == 0
    printed = capsys.readouterr().out
    assert "| the same bits under load     | 1 of 1 | ok" in printed
    assert "the model is wrong: another text came first\n  asked: " in printed  # random weights
    assert "Faults of the engine: 0." in printed


def test_bits_that_differ_are_a_fault_even_with_no_chat_template(
    tiny, tmp_path, capsys, monkeypatch
):
    base = edited(tiny, tmp_path, "tokenizer_config.json", chat_template=None)
    verdicts = check(capsys, base)
    assert "fault" not in verdicts and "an answer ends by itself" in verdicts["skipped"]
    seeds = iter(range(99))
    monkeypatch.setattr("chairlift.engine.active.mix", lambda *_: next(seeds))
    assert check(capsys, base)["fault"] == {"the same bits under load"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "ibm-granite/granite-4.0-350m",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_a_real_model_shows_no_fault(model, capsys):
    verdicts = check(capsys, model, "--weights", "int8")
    assert "fault" not in verdicts
    assert verdicts["ok"] >= {"a tool call", "the turn after a result"} or "MiniLM" in model
    assert "MiniLM" not in model or verdicts.keys() == {"ok"}


@pytest.mark.slow
def test_a_broken_engine_shows_on_a_real_model(capsys, monkeypatch):
    monkeypatch.setattr(Hermes, "read", lambda *_: [])
    monkeypatch.setattr(describing, "_eos_ids", lambda model: frozenset({100256}))  # its padding
    monkeypatch.setattr(InputProcessor, "_ends_of_turn", lambda self, *_: self.model.eos_ids)
    faults = check(capsys, "ibm-granite/granite-4.0-350m", "--weights", "int8")["fault"]
    assert faults >= {"an answer ends by itself", "a tool call"}
