"""A bug that one request runs into inside the engine ends that request alone."""

import threading

import pytest
from helpers import answer, greedy, make_guesses_cheap

from chairlift import LLM
from chairlift.engine.writer import ChoiceText, RequestWriter
from chairlift.grammar.guide import GrammarGuide

PROMPTS = ["a", "the unlucky one", "c"]
PARAMS = greedy(9, regex="[ab]xxxx[ab]{9}", n=2, stop="never")


class Panic(BaseException):
    """As a library in Rust raises."""


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, threads=1) as llm:
        make_guesses_cheap(llm)
        yield llm


@pytest.mark.parametrize(
    "stage",
    [
        (ChoiceText, "__init__"),
        (RequestWriter, "__init__"),
        (RequestWriter, "write"),
        (RequestWriter, "result"),
        (GrammarGuide, "masks"),
        (GrammarGuide, "forced"),
    ],
    ids=lambda stage: stage[1],
)
def test_the_others_go_on(llm, monkeypatch, caplog, stage):
    expected, method = llm.generate(PROMPTS, PARAMS), getattr(*stage)

    def faulty(self, *arguments):
        given = getattr(self, "request", None) or arguments[0]
        if len(getattr(given, "tokens", given)) > 12:
            raise Panic(PROMPTS[1])
        return method(self, *arguments)

    monkeypatch.setattr(*stage, faulty)
    first, unlucky, last = llm.generate(PROMPTS, PARAMS)
    assert (answer(first), answer(last)) == (answer(expected[0]), answer(expected[2]))
    assert "Panic" in unlucky.error and "Traceback" in caplog.text
    assert PROMPTS[1] not in caplog.text and not llm.stats.running


def test_requests_end_when_no_thread_can_start(llm, monkeypatch):
    params, start = greedy(9, json_schema={"const": 1}), threading.Thread.start
    llm.generate("a", params)

    def refuse_on(starter):
        def refusing(thread):
            if threading.current_thread().name == starter:
                raise RuntimeError("can't start new thread")
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", refusing)

    refuse_on("chairlift-outputs")  # for validation
    assert llm.generate("a", params)[0].text == "1"
    refuse_on(threading.current_thread().name)  # for guides
    assert "RuntimeError" in llm.generate("a", params)[0].error
    assert llm.generate("a", greedy(2))[0].token_ids
