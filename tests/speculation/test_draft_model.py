"""A draft model changes how many steps an answer takes, and nothing else."""

import json

import pytest
from checkpoints import SMOL, VARIANTS, edited, random_model, save
from helpers import answer, chairlift, greedy, make_guesses_cheap, random_prompts

from chairlift import LLM, ModelError, OptionError, SamplingParams
from chairlift.speculation.acceptance import AcceptanceRate


def run(model, prompts, params, **options):
    with LLM(model, **options) as llm:
        make_guesses_cheap(llm)
        return [answer(result) for result in llm.generate(prompts, params)], llm.stats


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("preempting", [{}, {"kv_cache_tokens": 512, "prefill_budget": 32}])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, temperature, preempting, monkeypatch):
    """That holds only if the draft has the request's noise, penalties and history."""
    verdicts = []
    monkeypatch.setattr(AcceptanceRate, "learn", lambda _, logprob, right: verdicts.append(right))
    prompts = random_prompts([300, 40, 5])
    params = SamplingParams(
        max_tokens=150, temperature=temperature, seed=3, frequency_penalty=2, ignore_eos=True
    )
    expected, plain = run(tiny, prompts, params, speculate="off", **preempting)
    answers, stats = run(tiny, prompts, params, draft_model=tiny, **preempting)
    assert answers == expected and stats.steps < plain.steps / 3
    assert len(verdicts) > 200 and all(verdicts)


def test_the_reference_backend_drafts_too(tiny):
    prompts, params = random_prompts([20]), greedy(30, ignore_eos=True, frequency_penalty=2)
    options = {"backend": "reference"}
    (drafted,), stats = run(tiny, prompts, params, draft_model=tiny, **options)
    (plain,), _ = run(tiny, prompts, params, speculate="off", **options)
    assert drafted[0][0].token_ids == plain[0][0].token_ids and stats.steps < 15


def test_it_stops_guessing_under_load(tiny):
    with LLM(tiny, draft_model=tiny) as llm:
        cost, drafter = (
            llm.loaded.runner.scheduler.cost,
            llm.loaded.runner.stepper.speculator.drafter,
        )
        cost.costs, cost.observe = cost.costs._replace(weights=4.0, row=1.0), lambda *_: None
        passes = len(drafter.cost.errors)
        params = greedy(20, ignore_eos=True, frequency_penalty=2)
        llm.generate(random_prompts([8] * 16), params)
        assert len(drafter.cost.errors) == passes
        llm.generate(random_prompts([8]), params)
        assert len(drafter.cost.errors) > passes


def test_a_draft_may_have_a_shorter_context_and_other_spare_ids(tiny, tmp_path):
    kind, settings = VARIANTS["qwen2"]
    sizes = {"vocab_size": 400, "max_position_embeddings": 64}
    other = save(random_model(kind, settings | sizes), tmp_path)
    prompts, params = random_prompts([5, 30]), SamplingParams(max_tokens=30, seed=0, n=2)
    for model, draft, more in [(tiny, other, random_prompts([90])), (other, tiny, [[399, 1]])]:
        expected, _ = run(model, prompts + more, params, speculate="off")
        assert run(model, prompts + more, params, draft_model=draft)[0] == expected


@pytest.mark.usefixtures("fitted_smol")
def test_guesses_keep_to_a_schema(smol):
    params = greedy(40, json_schema={"type": "array", "items": {"type": "integer"}}, logprobs=1)
    answers, stats = run(SMOL, ["Primes:"], params, weights="int8", draft_model=SMOL)
    assert answers == [answer(smol.generate("Primes:", params)[0])] and stats.accepted_tokens


def test_what_cannot_work_is_refused_by_name(tiny, tmp_path):
    spelling = json.loads((tiny / "tokenizer.json").read_text())["model"]
    spelling["vocab"] |= {"a": spelling["vocab"]["b"], "b": spelling["vocab"]["a"]}
    other = edited(tiny, tmp_path / "Other", "tokenizer.json", model=spelling)
    refusal = chairlift("generate", "Hi", "--model", tiny, "--draft-model", other, status=1).stderr
    assert f"{other} has another vocabulary" in refusal and "is 'b', not 'a'" in refusal
    with pytest.raises(ModelError, match="draft_model: "):
        LLM(tiny, draft_model=tmp_path)
    with pytest.raises(OptionError, match="speculate=off"):
        LLM(tiny, draft_model=tiny, speculate="off")
    for name in (7, ""):
        with pytest.raises(OptionError, match="a hub id or a folder"):
            LLM(tiny, draft_model=name)


def test_speculation_can_be_turned_off_where_the_environment_names_a_draft(tiny, monkeypatch):
    monkeypatch.setenv("CHAIRLIFT_DRAFT_MODEL", str(tiny))
    with LLM(tiny) as drafting, LLM(tiny, speculate="off") as plain:
        assert (
            "drafted by" in drafting.loaded.summary
            and not plain.loaded.runner.stepper.speculator.drafter
        )
