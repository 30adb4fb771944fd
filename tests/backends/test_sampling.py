from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
import torch
import transformers as hf
from checkpoints import edited, oracle_logprobs
from helpers import case, greedy, random_prompts

from chairlift import LLM, RequestError, SamplingParams

PROMPT = random_prompts([12])[0]


@pytest.fixture(scope="module", params=["native", "reference"])
def llm(request, tiny):
    with LLM(tiny, backend=request.param, weights="float32") as llm:
        yield llm


WARPINGS = [
    ({"temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5)]),
    ({"top_k": 4}, [hf.TopKLogitsWarper(4)]),
    ({"top_p": 0.4}, [hf.TopPLogitsWarper(0.4)]),
    ({"min_p": 0.3}, [hf.MinPLogitsWarper(0.3)]),
    ({"top_k": 10, "top_p": 0.7}, [hf.TopKLogitsWarper(10), hf.TopPLogitsWarper(0.7)]),
]


@pytest.mark.parametrize(
    ("llm", "settings", "warpers"),
    [
        case(backend, settings, warpers, quick=backend == "native" or len(warpers) == 2)
        for backend in ("native", "reference")
        for settings, warpers in WARPINGS
    ],
    indirect=["llm"],
)
def test_the_distribution_is_that_of_transformers(llm, variant, settings, warpers):
    scores = oracle_logprobs(variant("llama3")[1], PROMPT)[-1:]
    expected = hf.LogitsProcessorList(warpers)(None, scores).softmax(-1)[0]
    params = [SamplingParams(max_tokens=1, n=100, seed=s, **settings) for s in range(12)]
    counts = Counter(c.token_ids[0] for r in llm.generate([PROMPT] * 12, params) for c in r.choices)
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 1200 - p) for token, p in enumerate(expected.tolist())) < 0.04


def test_penalties_and_bias_change_the_choice_but_not_the_logprobs(llm, variant):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": -0.4, "presence_penalty": 1.0}
    params = greedy(40, logit_bias={5: 3, 6: 2.5}, logprobs=3, ignore_eos=True, **penalties)
    (result,) = llm.generate([PROMPT], params)
    with torch.no_grad():
        rows = variant("llama3")[1](torch.tensor([PROMPT + result.token_ids])).logits[0]
    for i, token in enumerate(result.token_ids):
        logits, made = rows[len(PROMPT) - 1 + i].clone(), result.token_ids[:i]
        raw = logits.log_softmax(-1)
        logits[[5, 6]] += torch.tensor([3, 2.5])
        seen = torch.tensor([PROMPT + made])
        logits = hf.RepetitionPenaltyLogitsProcessor(1.3)(seen, logits[None])[0]
        for earlier, count in Counter(made).items():
            logits[earlier] -= 1.0 - 0.4 * count
        assert token == logits.argmax()
        assert result.logprobs[i] == pytest.approx(raw[token].item(), abs=1e-3)
        assert list(result.top_logprobs[i]) == raw.topk(3).indices.tolist()


def test_seeds(llm):
    def sample(seed):
        params = SamplingParams(max_tokens=40, seed=seed, n=2, ignore_eos=True)
        return [choice.token_ids for choice in llm.generate([PROMPT], params)[0].choices]

    assert sample(0) == sample(0) != sample(1)
    assert sample(0)[0] != sample(0)[1]
    assert sample(None) != sample(None)


def test_unset_values_come_from_the_model(tiny, tmp_path):
    with LLM(edited(tiny, tmp_path, "generation_config.json", top_k=1)) as llm:
        each = [greedy(20), SamplingParams(max_tokens=20), SamplingParams(max_tokens=20, top_k=0)]
        best, default, free = (r.token_ids for r in llm.generate([PROMPT] * 3, each))
    assert best == default != free


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": -0.1},
        {"top_p": 1.5},
        {"top_k": -2},
        {"min_p": 2},
        {"n": 0},
        {"n": 129},
        {"max_tokens": -1},
        {"max_tokens": 1.5},
        {"max_tokens": True},
        {"seed": 2**64},
        {"logprobs": 21},
        {"stop": [""]},
        {"stop": ["x" * 1025]},
        {"stop": ["x"] * 65},
        {"stop": 3},
        {"logit_bias": {1: 101}},
        {"logit_bias": {"one": 1}},
        {"repetition_penalty": 0},
        {"frequency_penalty": 3},
        {"ignore_eos": "yes"},
    ],
)
def test_a_value_out_of_range_is_named(bad):
    (name,) = bad
    with pytest.raises(RequestError, match=f"^{name} must be .*, not .*$") as caught:
        SamplingParams(**bad)
    assert caught.value.param == name


def test_numpy_values_and_any_collection_become_plain():
    params = SamplingParams(
        seed=np.int64(3), top_p=np.float32(0.5), stop_token_ids=np.arange(2), choice={"a"}, n=None
    )
    plain = SamplingParams(seed=3, top_p=0.5, stop_token_ids=[0, 1], choice=["a"])
    assert repr(params) == repr(plain)


def test_every_field_is_checked():
    for field in fields(SamplingParams):
        with pytest.raises(RequestError, match=field.name):
            SamplingParams(**{field.name: object()})


def test_values_at_their_limits_run(llm):
    limits = {"n": 128, "logprobs": 20, "stop": ["x" * 1024] * 64, "seed": 2**64 - 1}
    for temperature in (1e-300, 1e-5, 100):
        params = SamplingParams(max_tokens=1, temperature=temperature, top_p=1e-60, **limits)
        (result,) = llm.generate([PROMPT], params)
        assert {c.token_ids[0] for c in result.choices} == {next(iter(result.top_logprobs[0]))}


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_models_bias_for_a_run_of_tokens_is_that_of_transformers(variant, tmp_path, backend):
    """The first run begins in the prompt, and the last forbids what the third would choose."""
    folder, model = variant("llama3")
    runs = [[[*PROMPT[-2:], 5], 30.0], [[5, 6], 30.0], [[6, 7], 30.0], [[5, 6, 7], -60.0]]
    edited(folder, tmp_path, "generation_config.json", sequence_bias=runs)
    with LLM(tmp_path, backend=backend, weights="float32") as llm:
        (result,) = llm.generate([PROMPT], greedy(8))
    settings = {"max_new_tokens": 8, "do_sample": False, "sequence_bias": runs}
    expected = model.generate(torch.tensor([PROMPT]), **settings)[0, len(PROMPT) :].tolist()
    assert result.token_ids == expected
    assert expected[:2] == [5, 6] and expected[2] != 7
