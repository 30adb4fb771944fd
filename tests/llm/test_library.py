import asyncio
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count, islice, repeat

import numpy as np
import psutil
import pytest
from checkpoints import SMOL
from helpers import answer, eventually, greedy, random_prompts

from chairlift import LLM, AsyncLLM, EngineError, OptionError, RequestError, batch_generate
from chairlift.server.settings import SERVER_OPTIONS

FOREVER = greedy(None, ignore_eos=True)


@pytest.fixture
def llm(tiny):
    with LLM(tiny, slots=4) as llm:
        yield llm


def slowed(llm):
    """Makes steps wait for a token each, so that a test decides how far a request gets."""
    gate = threading.Semaphore(0)
    llm.loaded.runner.stepper.observers.append(lambda step: gate.acquire(timeout=0.02))
    return gate


def test_the_three_kinds_of_prompt_agree(smol):
    chat = [{"role": "user", "content": "Hi"}]
    (first,) = smol.chat([chat], greedy(5))
    text = smol.loaded.model.tokenizer.decode(first.prompt_token_ids)
    others = smol.generate([chat, text, np.array(first.prompt_token_ids)], greedy(5))
    assert len(first.prompt_token_ids) == 31
    assert [r.index for r in others] == [0, 1, 2] and {r.text for r in others} == {first.text}
    assert 0 <= first.timings.queued < first.timings.first_token < first.timings.total


BAD = [
    ("", "empty"),
    ([], "empty"),
    ([1, 300], "300"),
    ([-1], "-1"),
    ([1.5], "1.5"),
    ([True], "True"),
    ([1] * 1024, "1024 tokens"),
    ("x" * 10**6, "characters"),
    ("\ud800", "surrogate"),
    (None, "None"),
    ([{"role": "wizard", "content": "x"}], "role"),
]


@pytest.mark.parametrize(("prompt", "named"), BAD, ids=range(len(BAD)))
def test_a_bad_prompt(llm, prompt, named):
    with pytest.raises(RequestError, match=named) as caught:
        llm.generate(["fine", prompt], greedy(2))
    assert caught.value.index == 1 and llm.stats.steps == 0
    results = sorted(llm.as_completed(["fine", prompt, "fine"], greedy(2)), key=lambda r: r.index)
    assert [r.error is None for r in results] == [True, False, True] and named in results[1].error


def test_a_request_that_can_never_fit_is_refused(tiny):
    with LLM(tiny, kv_cache_tokens=512) as llm:
        lengths = [1000, *range(495, 514)]
        results = [*llm.as_completed(([9] * n for n in lengths), greedy(4, ignore_eos=True))]
        assert len(results) == len(lengths)
        for result in results:
            if lengths[result.index] < 512:
                assert len(result.token_ids) == min(4, 512 - lengths[result.index])
            else:
                assert "512 tokens" in result.error


def test_params_must_pair_up(llm):
    with pytest.raises(RequestError, match="2 prompts but 1"):
        llm.generate(["a", "b"], [greedy(1)])


def test_as_completed_reads_lazily_and_aborts_when_dropped(llm):
    slowed(llm)
    read, params = count(), chain([greedy(3)] * 5, repeat(FOREVER))
    results = llm.as_completed(([1, next(read) % 256] for _ in count()), params)
    assert len(list(islice(results, 5))) == 5 and next(read) < 40
    eventually(lambda: llm.stats.running and llm.stats.waiting)
    del results
    eventually(lambda: not llm.stats.running and not llm.stats.waiting)
    assert llm.stats.generated_tokens < 1000  # one request that ran on would fill the context


def test_dropping_a_stream_aborts_it(llm):
    slowed(llm)
    next(llm.stream([1], FOREVER))
    eventually(lambda: not llm.stats.running)
    assert llm.stats.kv_usage == 0 and llm.stats.generated_tokens < 500


def test_threads_share_one_engine(llm):
    prompts = random_prompts(range(1, 25))
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda p: llm.generate([p], greedy(20))[0], prompts))
    assert list(map(answer, together)) == list(map(answer, llm.generate(prompts, greedy(20))))


def test_asyncio(tiny, llm):
    prompts = random_prompts(range(1, 9))

    async def main():
        expected = llm.generate(prompts, greedy(30))  # blocking calls work inside a loop too
        async with AsyncLLM(tiny) as engine:
            results = await asyncio.gather(*(engine.generate(p, greedy(30)) for p in prompts))
            assert [r.choices for r in results] == [r.choices for r in expected]
            deltas = [delta async for delta in engine.stream(prompts[0], greedy(30))]
            assert "".join(delta.text for delta in deltas) == expected[0].text
            slowed(engine)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(engine.generate([1], FOREVER), 0.2)
            await asyncio.to_thread(eventually, lambda: not engine.stats.running)
            assert engine.stats.generated_tokens < 1000

    asyncio.run(main())


def test_closing_ends_running_requests(llm):
    slowed(llm)
    next(stream := llm.stream([1], FOREVER))
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        list(stream)
    with pytest.raises(EngineError, match="closed"):
        llm.generate("more")


def test_a_failing_step_reaches_the_caller(llm):
    llm.loaded.runner.stepper.backend.run = lambda *_: 1 / 0
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        llm.generate(["a", "b"])


def test_memory_and_threads_come_back(smol):
    process = psutil.Process()
    smol.generate("Hi", greedy(1))
    threads, memory = process.num_threads(), process.memory_info().rss
    kept = []
    for closed in (True, True, False):
        llm = LLM(SMOL, threads=3, weights="bf16")
        llm.generate("Hi", greedy(2))
        if closed:
            llm.close()
            kept.append(llm)
        del llm
        gc.collect()
    eventually(lambda: process.num_threads() <= threads)
    assert process.memory_info().rss - memory < 200e6  # one copy of the weights is 270 MB


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused(llm):
    if (child := os.fork()) == 0:
        try:
            llm.generate([[1]], greedy(1))
        except EngineError as error:
            llm.close()
            os._exit(7 if "fork" in str(error) else 1)
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert llm.generate([[1]], greedy(1))[0].token_ids


def test_batch_generate_gives_texts_in_finishing_order(tiny):
    prompts = random_prompts([10, 55, 30])
    pairs = batch_generate(tiny, prompts, batch_size=2, max_seq_len=60, prefill_step=16)
    with LLM(tiny, max_model_len=60) as llm:
        assert dict(pairs) == {r.index: r.text for r in llm.generate(prompts, greedy(None))}
    assert pairs[0][0] == 1


def test_options_come_from_keywords_then_the_environment(tiny, monkeypatch):
    monkeypatch.setenv("CHAIRLIFT_SLOTS", "3")
    monkeypatch.setenv("CHAIRLIFT_WEIGHTS", "INT8")
    stats = LLM(tiny, slots=7).stats
    assert (stats.slots, stats.weights) == (7, "int8")
    monkeypatch.setenv("CHAIRLIFT_SLOTS", "many")
    with pytest.raises(OptionError, match="CHAIRLIFT_SLOTS"):
        LLM(tiny)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"slot": 1}, "did you mean slots"),
        ({"slots": 0}, "slots"),
        ({"weights": "fp8"}, "weights"),
        ({"max_model_len": 5000}, "context is 1,024"),
        ({"max_model_len": 500, "kv_cache_tokens": 100}, "kv_cache_tokens"),
        ({"backend": "reference", "weights": "int8"}, "float32"),
        ({"policy": "static", "max_gap_ms": 50}, "continuous"),
    ],
)
def test_an_option_is_never_ignored(tiny, options, named):
    with pytest.raises(OptionError, match=named):
        LLM(tiny, **options)


def test_what_other_libraries_lead_people_to_write(tiny):
    class Table(list):
        columns = ("text",)

    with LLM(tiny) as llm:
        params = greedy(3, ignore_eos=True)
        for call in (llm.chat, llm.generate):
            assert len(call("Hi", sampling_params=params)[0].token_ids) == 3
            with pytest.raises(RequestError, match="give one"):
                call("Hi", params, sampling_params=params)
            with pytest.raises(RequestError, match="one column"):
                call(Table(["text"]))
            assert len(call("Hi", sampling_params=iter([params]))[0].token_ids) == 3
        with pytest.raises(RequestError, match="one column"):
            llm.stream(Table([0, 1]))  # the names of a table that has no header
        with pytest.raises(RequestError, match="one column"):
            llm.classify("Hi", Table(["label", "description"]))
        conversation = [{"role": "user", "content": "Hi"}]
        tokens = llm.tokenize(conversation)
        assert tokens == llm.generate([conversation], params)[0].prompt_token_ids
        assert llm.detokenize(tokens) == "<user>Hi\n<assistant>"


def test_the_library_reads_the_commands_variables(tiny, monkeypatch, caplog):
    variables = {"MODEL": tiny, "MAX_NUM_SEQS": 3, "TREADS": 1} | dict.fromkeys(SERVER_OPTIONS, 1)
    for name, value in variables.items():
        monkeypatch.setenv(f"CHAIRLIFT_{name.upper()}", str(value))
    with LLM() as llm:
        assert llm.stats.slots == 3 and llm.loaded.model.graph.vocabulary == 300
    warned = [message for message in caplog.messages if "CHAIRLIFT" in message]
    assert warned == ["'CHAIRLIFT_TREADS' has no effect: did you mean CHAIRLIFT_THREADS?"]
