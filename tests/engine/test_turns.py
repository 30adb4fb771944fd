"""Several models on one set of threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
from helpers import answer, eventually, greedy, random_prompts

from chairlift import LLM, EngineError, ModelError, OptionError, machine
from chairlift.config import EngineOptions
from chairlift.engine.registry import start_engines
from chairlift.models.model import load_model

TEXTS = ["a b c " * length for length in range(1, 90, 4)]


@contextmanager
def together(*folders, **options):
    """An `LLM` for each, as a server would hold their engines."""
    engines = start_engines([(load_model(folder), EngineOptions(**options)) for folder in folders])
    with ExitStack() as stack:
        llms = [LLM.__new__(LLM) for _ in engines]
        for llm, engine in zip(llms, engines, strict=True):
            llm._engine = engine
            stack.callback(engine.close)
        yield llms


@pytest.mark.parametrize("gap", [0, 0.01, 100])
def test_each_model_answers_as_it_does_alone(encoder, variant, gap):
    folders = variant("llama3")[0], variant("lfm2")[0], encoder("bert-mean")[0]
    prompts, params = random_prompts([3, 300, 40, 90]), greedy(30, ignore_eos=True, logprobs=1)

    def run(llm):
        if llm._engine.model.task == "embed":
            return llm.embed(TEXTS * 4).tolist()
        return [answer(result) for result in llm.generate(prompts, params)]

    alone = []
    for folder in folders:
        with LLM(folder, weights="int8") as llm:
            alone.append(run(llm))
    with together(*folders, weights="int8", max_gap_ms=gap) as llms, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, llms)) == alone
        assert len({id(llm._engine.backend.device) for llm in llms}) == 1


def test_a_stream_goes_on_in_the_middle_of_an_embedders_step(encoder, tiny):
    """No op fits in this target, so each is a turn."""
    with together(tiny, encoder("bert-mean")[0], max_gap_ms=0.001, speculate="off") as (
        chat,
        embedder,
    ):
        order = []
        for llm in (chat, embedder):
            llm._engine.stepper.observers.append(lambda _, llm=llm: order.append(llm))
        run = embedder._engine.backend.run
        embedder._engine.backend.run = lambda *a: order.append("begun") or run(*a)
        with ThreadPoolExecutor(1) as pool:
            embedding = pool.submit(embedder.embed, TEXTS * 20)
            eventually(lambda: order)
            chat.generate("a", greedy(200, ignore_eos=True))
            embedding.result()
    steps = "".join({chat: "c", embedder: " ", "begun": "["}[event] for event in order).split()
    assert max(len(step.partition("[")[2]) for step in steps) >= 8


def test_waiting_is_not_learnt_as_cost(encoder, tiny):
    with together(tiny, encoder("bert-mean")[0], max_gap_ms=20) as (chat, embedder):
        learnt, spans = [], []
        chat._engine.scheduler.pacer.observe = lambda _, seconds: learnt.append(seconds)
        for llm in (chat, embedder):
            llm._engine.stepper.observers.append(lambda step, llm=llm: spans.append((llm, step)))
        with ThreadPoolExecutor(1) as pool:
            embedding = pool.submit(embedder.embed, TEXTS * 20)
            eventually(lambda: spans)
            chat.generate("a", greedy(10, ignore_eos=True))
            embedding.result()
    own = [step for llm, step in spans if llm is chat]
    first, last = own[0].start, own[-1].end
    others = [s for llm, s in spans if llm is embedder and first < s.start < s.end < last]
    whole = [s for s in others if not any(s.start < step.end < s.end for step in own)]
    assert sum(learnt) <= last - first - sum(s.end - s.start for s in whole)


def test_one_models_failure_leaves_the_others_running(encoder, tiny, caplog):
    with together(tiny, encoder("bert-mean")[0]) as (chat, embedder):
        chat._engine.backend.run = None
        with pytest.raises(EngineError):
            chat.generate("a")
        assert np.isfinite(embedder.embed(TEXTS)).all()


def test_the_models_divide_one_memory(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: memory)
    memory = 210 * 2**20
    with together(tiny, tiny) as llms:
        pools = [
            llm._engine.footprint.layout.capacity(llm._engine.loaded.size.blocks) for llm in llms
        ]
        assert 4 * 2**20 < sum(pools) < 10 * 2**20
    with pytest.raises(ModelError, match="beside the models before it: the model does not fit"):
        start_engines([(load_model(tiny), EngineOptions())] * 3)
    with pytest.raises(OptionError, match="the same threads"):
        start_engines([(load_model(tiny), EngineOptions(threads=n)) for n in (1, 2)])


@pytest.mark.parametrize("busy", [False, True])
def test_closing_does_not_wait_for_another_models_step(encoder, tiny, busy):
    with together(tiny, encoder("bert-mean")[0]) as (chat, embedder), ThreadPoolExecutor(1) as pool:
        inside, release, updates = Event(), Event(), []
        embedder._engine.stepper.observers.append(lambda _: inside.set() or release.wait())
        embedding, engine = pool.submit(embedder.embed, "a"), chat._engine
        try:
            inside.wait()
            if busy:
                engine.submit([engine.intake.job("a", None)], updates.extend)
                eventually(lambda: engine.scheduler.busy)
            engine.close()
            assert not engine._thread.is_alive()
            assert [update.result.error for update in updates] == ["the engine is closed"] * busy
        finally:
            release.set()
        assert np.isfinite(embedding.result()).all()


@pytest.mark.parametrize("gap", [0, 100])
def test_a_prefill_that_no_target_sizes_can_give_way(tiny, gap):
    with together(tiny, tiny, max_gap_ms=gap, prefill_budget=64) as (llm, _):
        backend, beside_a_stream = llm._engine.backend, set()

        run, allowed = backend.run, []
        backend.run = lambda batch, seconds: allowed.append(seconds) or run(batch, seconds)

        def note(step):
            if len({chunk.decode for chunk in step.plan.chunks}) == 2:
                beside_a_stream.add(allowed[-1] < float("inf"))

        llm._engine.stepper.observers.append(note)
        llm.generate(random_prompts([3, 250]), greedy(20, ignore_eos=True))
    assert beside_a_stream == {gap == 0}


def test_a_drafts_memory_is_not_given_to_the_next_model(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 210 * 2**20)
    first = EngineOptions(draft_model=tiny, kv_cache_tokens=1024)
    spare = []
    for options in (first, replace(first, draft_model=None)):
        engines = start_engines([(load_model(tiny), own) for own in (options, EngineOptions())])
        spare.append(engines[1].loaded.spare_memory)
        for engine in engines:
            engine.close()
    footprint = engines[0].footprint
    assert spare[1] - spare[0] > footprint.weight_bytes // 4
