"""Plain requests go into the engine, and outputs and statistics come out."""

import pickle
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import FrozenInstanceError
from itertools import pairwise

import pytest
from helpers import answer, eventually, greedy, random_prompts

from chairlift import LLM, RequestError, SamplingParams
from chairlift.engine.session import Session, run_all

ELSEWHERE = """
import pickle, sys
inputs, prompt, params = pickle.load(sys.stdin.buffer)
request = inputs.request(prompt, params)
heavy = ("numpy", "chairlift.engine", "chairlift.graph", "chairlift.backends", "chairlift._native")
pickle.dump((request, [name for name in heavy if name in sys.modules]), sys.stdout.buffer)
"""
SET = {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 2}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, threads=1, speculate="off") as llm:
        yield llm


@pytest.fixture
def steps(llm):
    unsubscribe = llm.engine.subscribe((seen := []).append)
    yield seen
    unsubscribe()


def test_a_request_that_another_process_made_gets_the_same_answer(llm):
    params = SamplingParams(json_schema=SET, bad_words=["cab"], max_tokens=20, seed=1, n=2)
    messages = [{"role": "user", "content": "a cab"}]
    given = pickle.dumps((llm.inputs, messages, params))
    made = subprocess.check_output([sys.executable, "-c", ELSEWHERE], input=given)
    request, imported = pickle.loads(made)
    (last,) = run_all(llm.engine, [request])
    assert answer(last.result) == answer(llm.chat(messages, params)[0]) and not imported
    with pytest.raises(FrozenInstanceError):
        request.stream = True


def test_a_grammar_that_nobody_checked_fails_only_its_own_request(llm):
    elsewhere, bad = pickle.loads(pickle.dumps(llm.inputs)), greedy(5, grammar="start: missing")
    with pytest.raises(RequestError) as refusal:
        llm.inputs.request("a", bad)
    requests = [elsewhere.request("a", params) for params in (bad, greedy(5, regex="[ab]{9}"))]
    ended = {output.request: output for output in run_all(llm.engine, requests)}
    failed, answered = map(ended.get, requests)
    assert str(failed.error) == str(refusal.value) and failed.usage == (0, 0, 0, 0)
    assert len(answered.result.text) >= 5 and not answered.error


def test_an_aborted_request_is_told_what_was_computed(tiny):
    with LLM(tiny, slots=1, prefill_budget=32, threads=1) as llm:
        requests = [llm.inputs.request(p, greedy(9)) for p in random_prompts([200, 200])]
        stepper = llm.loaded.runner.stepper
        stepper.observers.append(lambda _: llm.stats.steps == 2 and llm.engine.abort(requests))
        begun, waiting = run_all(llm.engine, requests)
    assert (begun.usage.prompt, waiting.usage.prompt) == (64, 0)
    assert begun.result.finish_reason == waiting.result.finish_reason == "abort"


def test_steps_go_on_while_outputs_are_taken_and_a_stop_string_still_ends_at_its_token(llm):
    (whole,) = llm.generate("a", greedy(40, ignore_eos=True))
    stop = llm.detokenize(whole.token_ids[3:6])
    params = greedy(40, ignore_eos=True, stop=stop)
    (prompt,) = llm.generate("a", params)
    assert prompt.stop_reason == stop and 1 < len(prompt.token_ids) <= 6

    before, go, outputs = llm.stats, threading.Event(), []
    request = llm.inputs.request("a", params, stream=True)
    llm.engine.submit([request], lambda news: go.wait(60) and outputs.extend(news))
    try:
        eventually(lambda: (now := llm.stats).steps > before.steps and not now.running)
    finally:
        go.set()
    eventually(lambda: outputs and outputs[-1].last)
    made = llm.stats.generated_tokens - before.generated_tokens
    assert answer(outputs[-1].result) == answer(prompt)
    assert made == outputs[-1].usage.output == len(prompt.token_ids)


def test_the_loop_does_not_run_far_ahead_of_its_outputs(llm):
    before, go = llm.stats.steps, threading.Event()
    request = llm.inputs.request("a", greedy(500, ignore_eos=True), stream=True)
    llm.engine.submit([request], lambda _: go.wait(60))
    try:
        eventually(lambda: llm.stats.steps > before + 5)
        time.sleep(0.1)
        assert llm.stats.steps < before + 20
    finally:
        llm.engine.abort([request])
        go.set()
    eventually(lambda: not llm.stats.running)


def test_step_statistics_add_up_to_the_answers(llm, steps):
    prompts = random_prompts([5, 300])
    results = llm.generate(prompts, SamplingParams(max_tokens=6, ignore_eos=True, n=2))
    work = [each for step in steps for each in step.work]
    for result in results:
        for number, choice in enumerate(result.choices):
            parts = [w for w in work if (w.request.index, w.choice) == (result.index, number)]
            assert [token for part in parts for token in part.sampled] == choice.token_ids
    assert [step.shape.rows for step in steps] == [sum(w.tokens for w in s.work) for s in steps]
    assert steps[0].running and not steps[-1].running


def test_the_longest_gap_is_one_that_a_stream_saw(tiny):
    with LLM(tiny, kv_cache_tokens=256, max_model_len=200, speculate="off", threads=1) as llm:
        llm.engine.subscribe((steps := []).append)
        results = llm.generate(random_prompts([10] * 4), greedy(150, ignore_eos=True))
        assert llm.stats.preemptions
    for result in results:
        sampling = [
            s for s in steps for w in s.work if w.sampled and w.request.index == result.index
        ]
        assert result.timings.longest_gap == max(b.end - a.end for a, b in pairwise(sampling))
    assert llm.stats.longest_decode_gap == max(result.timings.longest_gap for result in results)


def test_a_caller_that_raises_harms_no_other(llm, caplog):
    unsubscribe = llm.engine.subscribe(lambda _: 1 / 0)
    with closing(Session(llm.engine)) as session:
        llm.engine.submit([llm.inputs.request("a", greedy(2))], lambda _: 1 / 0)
        session.submit([llm.inputs.request("b", greedy(4, ignore_eos=True))])
        (last,) = session.outputs()
    unsubscribe()
    assert last.usage.output == 4 and "ZeroDivisionError" in caplog.text


def test_a_large_submission_joins_the_queue_over_several_steps(llm, steps):
    params = greedy(1, n=2, stop_token_ids=[7, 8])
    requests = [llm.inputs.request([index % 200], params) for index in range(300)]
    assert len({id(request.stop_ids) for request in pickle.loads(pickle.dumps(requests))}) == 1
    assert sum(output.usage.output for output in run_all(llm.engine, requests)) == 600
    assert steps[0].waiting < 128 < max(step.waiting for step in steps)
