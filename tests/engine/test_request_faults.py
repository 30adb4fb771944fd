"""A bug that one request runs into on the engine's thread ends that request alone."""

import pytest
from helpers import answer, greedy, make_guesses_cheap

from chairlift import LLM
from chairlift.engine.job import Job
from chairlift.text.guide import GrammarGuide

PROMPTS = ["a", "the unlucky one", "c"]
PARAMS = greedy(9, regex="[ab]xxxx[ab]{9}", n=2)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, threads=1) as llm:
        make_guesses_cheap(llm)
        yield llm


@pytest.mark.parametrize(
    "stage",
    [
        (Job, "start"),
        (Job, "absorb"),
        (Job, "result"),
        (GrammarGuide, "masks"),
        (GrammarGuide, "forced"),
    ],
    ids=lambda stage: stage[1],
)
def test_the_others_go_on(llm, monkeypatch, caplog, stage):
    expected, method = llm.generate(PROMPTS, PARAMS), getattr(*stage)

    def faulty(self, *arguments):
        if len(self.prompt if isinstance(self, Job) else arguments[0]) > 12:
            raise KeyError(PROMPTS[1])
        return method(self, *arguments)

    monkeypatch.setattr(*stage, faulty)
    first, unlucky, last = llm.generate(PROMPTS, PARAMS)
    assert (answer(first), answer(last)) == (answer(expected[0]), answer(expected[2]))
    assert "KeyError" in unlucky.error and "Traceback" in caplog.text
    assert PROMPTS[1] not in caplog.text and not llm.stats.running
