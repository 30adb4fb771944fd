"""Several models in one engine, on one set of threads."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import answer, eventually, greedy, random_prompts

from chairlift import EngineError, ModelError, OptionError, machine
from chairlift.config import EngineOptions
from chairlift.engine.engine import Engine
from chairlift.engine.rotation import Rotation
from chairlift.engine.session import run_all
from chairlift.engine.stepper import clock
from chairlift.engine.vectors import vectors_of
from chairlift.loading.loader import carry_out, plan_load
from chairlift.loading.together import load_together
from chairlift.models.model import load_model

TEXTS = ["a b c " * length for length in range(1, 90, 4)]
PROMPTS, PARAMS = random_prompts([3, 300, 40, 90]), greedy(30, ignore_eos=True, logprobs=1)


def loaded_with(folder_and_options):
    pairs = enumerate(folder_and_options)
    return load_together([(load_model(folder), options, f"m{i}") for i, (folder, options) in pairs])


@contextmanager
def together(*folders, **options):
    """The engine, and then each model."""
    models = loaded_with((folder, EngineOptions(**options)) for folder in folders)
    with closing(Engine(model.runner for model in models)) as engine:
        yield engine, *models


def generate(engine, model, prompts=PROMPTS, params=PARAMS):
    requests = [model.inputs.request(prompt, params, index=i) for i, prompt in enumerate(prompts)]
    return {output.result.index: answer(output.result) for output in run_all(engine, requests)}


def embed(engine, model, texts=TEXTS * 4):
    outputs = run_all(engine, model.inputs.pooling.to_embed(texts))
    return vectors_of(outputs, model.inputs.model.width).tolist()


def run(engine, model):
    return (embed if model.inputs.model.task == "embed" else generate)(engine, model)


def watch_backend(model, note):
    """Calls `note` with the seconds that each native call is allowed."""
    backend = model.backend
    run = backend.run
    backend.run = lambda batch, seconds: note(seconds) or run(batch, seconds)


@pytest.fixture(scope="module")
def bert(stored):
    return stored("bert-mean")


@pytest.mark.parametrize("gap", [0, 0.01, 100])
def test_each_model_answers_as_it_does_alone(stored, bert, gap):
    folders, alone = (stored("llama3"), stored("lfm2"), bert), []
    for folder in folders:
        with together(folder, weights="int8") as (engine, model):
            alone.append(run(engine, model))
    with together(*folders, weights="int8", max_gap_ms=gap) as (engine, *models):
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(run, [engine] * 3, models)) == alone
        assert len({id(model.backend.device) for model in models}) == 1


def test_a_stream_goes_on_in_the_middle_of_an_embedders_step(bert, tiny):
    """No op fits in this target, so each is a turn."""
    with together(tiny, bert, max_gap_ms=0.001, speculate="off") as (engine, chat, embedder):
        steps = []
        engine.subscribe(steps.append)
        with ThreadPoolExecutor(1) as pool:
            embedding = pool.submit(embed, engine, embedder, TEXTS * 20)
            eventually(lambda: steps)
            generate(engine, chat, ["a"], greedy(200, ignore_eos=True))
            embedding.result()
    streamed = [step.end for step in steps if step.model == "m0"]
    spans = [(step.start, step.end) for step in steps if step.model == "m1"]
    assert max(sum(start < time < end for time in streamed) for start, end in spans) >= 8


def test_waiting_is_not_learnt_as_cost(bert, tiny):
    with together(tiny, bert, max_gap_ms=20) as (engine, chat, embedder):
        learnt, steps = [], []
        chat.runner.scheduler.pacer.observe = lambda _, seconds: learnt.append(seconds)
        engine.subscribe(steps.append)
        with ThreadPoolExecutor(1) as pool:
            embedding = pool.submit(embed, engine, embedder, TEXTS * 20)
            eventually(lambda: steps)
            generate(engine, chat, ["a"], greedy(10, ignore_eos=True))
            embedding.result()
    chats = [step for step in steps if step.model == "m0"]
    first, last = chats[0].start, chats[-1].end
    others = [s for s in steps if s.model == "m1" and first < s.start < s.end < last]
    whole = [s for s in others if not any(s.start < step.end < s.end for step in chats)]
    assert sum(learnt) <= last - first - sum(s.end - s.start for s in whole)


def test_one_models_failure_leaves_the_others_running(bert, tiny):
    with together(tiny, bert) as (engine, chat, embedder):
        watch_backend(chat, lambda _: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                generate(engine, chat)
        assert np.isfinite(embed(engine, embedder)).all()
        assert engine.failure("m0") and not engine.failure("m1")


def test_models_come_and_go_beside_a_running_one(bert, tiny):
    with together(bert) as (engine, embedder):
        vectors = embed(engine, embedder)
    with together(tiny) as (engine, chat), ThreadPoolExecutor(1) as pool:
        alone = generate(engine, chat)
        for _ in range(2):
            answers = pool.submit(generate, engine, chat)
            plan = plan_load(load_model(bert), EngineOptions(), "e")
            embedder = carry_out(plan, device=chat.backend.device)
            engine.add(embedder.runner)
            assert embed(engine, embedder) == vectors

            requests, outputs = embedder.inputs.pooling.to_embed(TEXTS * 50), []
            engine.submit(requests, outputs.extend)
            engine.remove("e")
            eventually(lambda: len(outputs) == len(requests))  # noqa: B023
            assert str(outputs[-1].error) == "e has been unloaded"
            with pytest.raises(EngineError, match="e is not loaded"):
                embed(engine, embedder)
            assert answers.result() == alone
        with pytest.raises(OptionError, match="m0 names two models"):
            engine.add(chat.runner)


def test_closing_ends_the_requests_of_every_model(bert, tiny):
    outputs = []
    with together(tiny, bert, max_gap_ms=0.001) as (engine, chat, embedder):
        requests = embedder.inputs.pooling.to_embed(TEXTS * 50)
        engine.submit(requests, outputs.extend)
        engine.submit([chat.inputs.request("a", greedy(900, ignore_eos=True))], outputs.extend)
    assert len(outputs) == len({output.request for output in outputs}) == len(requests) + 1
    assert {o.request.model for o in outputs if str(o.error) == "the engine is closed"} == {
        "m0",
        "m1",
    }


@pytest.mark.parametrize("gap", [0, 100])
def test_a_prefill_that_no_target_sizes_can_give_way(tiny, gap):
    with together(tiny, tiny, max_gap_ms=gap, prefill_budget=64) as (engine, model, _):
        allowed, beside_a_stream = [], set()

        def note(step):
            if len({chunk.decode for chunk in step.plan.chunks}) == 2:
                beside_a_stream.add(allowed[-1] < math.inf)

        watch_backend(model, allowed.append)
        model.runner.stepper.observers.append(note)
        generate(engine, model, random_prompts([3, 250]), greedy(20, ignore_eos=True))
    assert beside_a_stream == {gap == 0}


@pytest.mark.parametrize("big_gap", [0.1, 0.75])
def test_prompts_get_time_beside_a_model_whose_decodes_are_slow(big_gap):
    def runner(gap, decodes, prompts):
        scheduler = Mock(
            pacer=Mock(max_gap=gap), decode_seconds=lambda: decodes, has_prompts=prompts
        )
        return Mock(busy=True, scheduler=scheduler)

    small, big = runner(0.1, 0.0, True), runner(big_gap, 0.15, False)
    began = clock()
    turn = Rotation().next([small, big])
    assert turn.runner is small and turn.deadline - began > max(0.01, big_gap - 0.25)


def test_the_models_divide_one_memory(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 210 * 2**20)
    with together(tiny, tiny) as (_, *models):
        pools = [m.memory.footprint.layout.capacity(m.memory.size.blocks) for m in models]
        assert 4 * 2**20 < sum(pools) < 10 * 2**20
    with pytest.raises(ModelError, match="beside the models before it: the model does not fit"):
        loaded_with([(tiny, EngineOptions())] * 3)
    with pytest.raises(OptionError, match="the same threads"):
        loaded_with((tiny, EngineOptions(threads=n)) for n in (1, 2))


def test_a_drafts_memory_is_not_given_to_the_next_model(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 210 * 2**20)
    first, spare = EngineOptions(draft_model=tiny, kv_cache_tokens=1024), []
    for options in (first, replace(first, draft_model=None)):
        models = loaded_with([(tiny, options), (tiny, EngineOptions())])
        spare.append(models[1].memory.spare)
        Engine(model.runner for model in models).close()
    assert spare[1] - spare[0] > models[0].memory.footprint.weight_bytes // 4
