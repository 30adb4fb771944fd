"""The library as a notebook uses it: with tables, progress bars, reprs and tooltips."""

import asyncio
import inspect
import threading
from typing import get_args

import pandas as pd
import pytest
from helpers import greedy

from chairlift import LLM, AsyncLLM, Choice, Delta, RequestError, Result
from chairlift.config import ENGINE_OPTIONS
from chairlift.llm.keywords import EngineKeywords

TEXTS = pd.Series(["one", "two", "three"], index=[7, 3, 5])


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, threads=1) as llm:
        yield llm


@pytest.mark.parametrize("call", ["generate", "chat", "as_completed"])
def test_a_bar_counts_the_prompts_and_changes_nothing_else(llm, call, capsys):
    def texts(**more):
        return {each.index: each.text for each in getattr(llm, call)(TEXTS, greedy(2), **more)}

    threads, quiet = threading.active_count(), texts()
    assert capsys.readouterr() == ("", "")
    assert texts(progress=True) == quiet and len(quiet) == 3
    assert "3/3" in capsys.readouterr().err and threading.active_count() == threads


@pytest.mark.parametrize(
    ("model", "call", "arguments"),
    [("bert-mean", "embed", [TEXTS]), ("bert-pairs", "rerank", ["which", TEXTS])],
)
def test_a_bar_counts_the_texts(stored, capsys, model, call, arguments):
    with LLM(stored(model), threads=1) as llm:
        assert len(getattr(llm, call)(*arguments, progress=True)) == 3
    assert "3/3" in capsys.readouterr().err
    with AsyncLLM(stored(model), threads=1) as llm:
        assert len(asyncio.run(getattr(llm, call)(*arguments, progress=True))) == 3
    assert "3/3" in capsys.readouterr().err


def test_a_column_of_numbers_is_not_token_ids(llm):
    column = pd.Series([5, 6, 7])
    for numbers in (column, column.to_numpy(), column.tolist()):
        with pytest.raises(RequestError, match=r"prompt 0: .* not the number 5"):
            llm.chat(numbers)
    with pytest.raises(RequestError, match=r"prompt 1: .* not the number nan"):
        llm.chat(pd.Series(["a", float("nan")]))
    with pytest.raises(RequestError, match="prompt 0: a prompt is text"):
        llm.generate(column)
    assert llm.generate([5, 6, 7], greedy(1))[0].prompt_token_ids == [5, 6, 7]


def test_a_repr_is_short():
    choice = Choice(text="Paris", token_ids=[1] * 99, finish_reason="stop")
    result = Result(index=2, prompt_token_ids=[1] * 999, choices=[choice])
    assert repr(result) == "Result(index=2, text='Paris', finish_reason='stop')"
    assert repr(Delta(text="a")) == "Delta(choice=0, text='a')"
    assert "error='too long'" in repr(Result(index=0, error="too long"))
    assert repr(Result(index=0, choices=[choice] * 2)).count("Paris") == 2
    assert len(repr(Choice(text="word " * 999))) < 100


def test_editors_are_told_of_every_option():
    typed = EngineKeywords.__annotations__
    assert typed.keys() == ENGINE_OPTIONS.keys(), "add it to llm/keywords.py"
    for name, option in ENGINE_OPTIONS.items():
        assert not option.choices or get_args(typed[name]) == option.choices
        assert f"{name}: {option.help}" in inspect.getdoc(LLM.__init__)
