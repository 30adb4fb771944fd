"""A request's tokens and logprobs are bit for bit those of its solo run."""

import random
from collections import Counter
from itertools import cycle

import chairlift._native as native
import pytest
from checkpoints import SMOL, VARIANTS
from helpers import APPLE, answer, case, greedy, make_guesses_cheap, random_prompts
from loads import ALONE, random_options, random_requests

from chairlift import LLM


def preempt_now_and_then(llm, rng):
    """Windows take so little memory that a small pool alone seldom does it."""
    scheduler = llm.loaded.runner.scheduler
    begin_step = scheduler.queue.begin_step

    def harsher():
        if (begun := [s for s in scheduler.running if s.computed]) and rng.random() < 0.15:
            scheduler.preempt(rng.choice(begun))
        begin_step()

    scheduler.queue.begin_step = harsher


def schedules_agree(variant, name, weights, rounds):
    """Returns the sums of the engines' counters."""
    rng, folder, seen = random.Random(name + weights), variant(name)[0], Counter()
    precision = {"weights": weights, "kv_cache_dtype": rng.choice(["auto", "auto", "int8"])}
    prompts, params = random_requests(rng)
    with LLM(folder, **precision, **ALONE) as llm:
        solo = [answer(llm.generate([p], s)[0]) for p, s in zip(prompts, params, strict=True)]
    for changes in rounds:
        options = random_options(rng) | changes
        if options["speculate"] == "auto":
            drafts = [None, folder, variant(rng.choice(["qwen2", "qwen3_5", "gemma3"]))[0]]
            options["draft_model"] = rng.choice(drafts)
        with LLM(folder, **precision, **options) as llm:
            make_guesses_cheap(llm)
            if changes.get("preemption"):
                preempt_now_and_then(llm, random.Random(0))
            assert [answer(r) for r in llm.generate(prompts, params)] == solo, (name, options)
            assert llm.stats.kv_usage == 0
            seen.update({k: v for k, v in vars(llm.stats).items() if isinstance(v, int)})
    return seen


@pytest.mark.parametrize("name", VARIANTS)
def test_whatever_the_schedule(variant, name):
    """Each family gets every feature at int8."""
    tight = {
        "kv_cache_tokens": 448,
        "slots": 32,
        "policy": "continuous",
        "max_gap_ms": 0,
        "threads": 2,
        "prefill_budget": 50,
    }
    rounds = [
        tight | {"preemption": "swap", "prefix_cache": True, "speculate": "auto"},
        tight | {"preemption": "recompute", "prefix_cache": False},
        {"prefix_cache": True, "speculate": "auto", "slots": 2, "max_gap_ms": 0},
    ]
    seen = schedules_agree(variant, name, "int8", rounds)
    for feature in ("cached_tokens", "recomputed_tokens", "swapped_blocks", "accepted_tokens"):
        assert seen[feature], f"no run had any {feature}"


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        case(name, weights, quick=weights == in_turn)
        for name, in_turn in zip(VARIANTS, cycle(["int7", "float32", "bf16", "int8"]))
        for weights in ("float32", "bf16", "int8", "int7", "int4")
    ],
)
def test_whatever_the_options_at_each_precision(variant, name, weights):
    schedules_agree(variant, name, weights, [{}])


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        case(name, weights, quick=weights == "auto" or name in ("qwen3", "lfm2_moe"))
        for name, small in [
            ("qwen3", "int4"),
            ("gemma4", "int5"),
            ("llama-biased", "int6"),
            ("lfm2_moe", "int6"),
            ("qwen3_5_moe", "int5"),
            ("gpt_oss", "int4"),
        ]
        for weights in ("auto", small)
    ],
)
def test_integer_weights_give_the_same_bits_on_every_isa(variant, name, weights):
    prompts, params = random_requests(random.Random(0))
    answers = []
    kv = "int8" if name in ("qwen3", "gemma4") else "auto"
    for isa in native.supported_isas():
        with LLM(variant(name)[0], weights=weights, kv_cache_dtype=kv, isa=isa) as llm:
            answers.append([answer(result) for result in llm.generate(prompts, params)])
    assert all(other == answers[-1] for other in answers)


@pytest.mark.parametrize(
    "name", ["qwen2", "lfm2", *(case(name, quick=False) for name in ("gemma4", "qwen3_5"))]
)
def test_the_reference_backend_under_the_same_load(variant, name):
    """Twins that are resumed start from blocks which the same step finishes."""
    prompts = random_prompts([20]) * 4 + random_prompts([70], seed=1)
    params = greedy(115, logprobs=0, ignore_eos=True)
    with LLM(variant(name)[0], weights="float32", **ALONE) as llm:
        expected = llm.generate(prompts, params)
    for preemption, speculate in [("recompute", "off"), ("swap", "auto")]:
        with LLM(
            variant(name)[0], backend="reference", preemption=preemption, speculate=speculate
        ) as llm:
            make_guesses_cheap(llm)
            preempt_now_and_then(llm, random.Random(0))
            for ours, solo in zip(llm.generate(prompts, params), expected, strict=True):
                assert ours.token_ids == solo.token_ids
                assert ours.logprobs == pytest.approx(solo.logprobs, abs=0.002)


def test_greedy_alone_and_among_fifteen(smol):
    params = greedy(200, logprobs=1)
    (alone,) = smol.generate("Once upon a time", params)
    others = [f"Story {i}: " + "far " * 3 * i for i in range(15)]
    lengths = [greedy(5 + 4 * i) for i in range(15)]
    crowd = smol.generate([*others, "Once upon a time"], [*lengths, params])
    assert answer(crowd[-1]) == answer(alone)


def test_exhausting_the_pool_kills_nobody(tiny):
    with LLM(tiny, kv_cache_tokens=1024) as llm:
        results = llm.generate([[9] * (100 + i) for i in range(4)], greedy(600, ignore_eos=True))
        assert [len(result.token_ids) for result in results] == [600] * 4
        assert llm.stats.preemptions and llm.stats.kv_usage == 0


@pytest.mark.usefixtures("fitted_smol")
def test_preempted_output_is_whole(smol):
    prompts = [f"Chapter {i} began" for i in range(8)]
    params = greedy(100, ignore_eos=True, frequency_penalty=0.5)
    with LLM(SMOL, weights="int8", kv_cache_tokens=384) as small:
        assert list(map(answer, small.generate(prompts, params))) == list(
            map(answer, smol.generate(prompts, params))
        )
        assert small.stats.preemptions


@pytest.mark.usefixtures("fitted_smol")
def test_cache_hits_change_nothing(smol):
    text = smol.generate("It was a dark night, and the lift had stopped. " * 30, greedy(0))[0]
    prompts = [text.prompt_token_ids[:length] for length in (31, 32, 33, 300)]
    with LLM(SMOL, weights="int8", prefix_cache=False) as llm:
        expected = list(map(answer, llm.generate(prompts, greedy(6, logprobs=1))))
        assert llm.stats.cached_tokens == 0
    for _ in range(3):
        results = smol.generate(prompts, greedy(6, logprobs=1))
        assert list(map(answer, results)) == expected
        next(smol.stream([*prompts[-1], APPLE], greedy(50)))  # dropped, and so aborted
        smol.generate([prompts[-1]], greedy(50, stop=" "))
    assert [result.cached_tokens for result in results] == [0, 0, 32, 288]
    assert results[-1].prompt_token_ids == prompts[-1]


def test_a_failing_disk_falls_back_to_recompute(tiny, monkeypatch, caplog):
    prompts, params = random_prompts([60] * 6), greedy(150, ignore_eos=True)
    with LLM(tiny, **ALONE) as llm:
        expected = list(map(answer, llm.generate(prompts, params)))

    def full(*_):
        raise OSError(28, "No space left on device")

    for call, fault in [("pwritev", full), ("preadv", full), ("pwritev", lambda *_: 10)]:
        caplog.clear()
        with (
            monkeypatch.context() as patch,
            LLM(tiny, kv_cache_tokens=512, preemption="swap") as llm,
        ):
            patch.setattr(f"os.{call}", fault)
            assert list(map(answer, llm.generate(prompts, params))) == expected
            assert llm.stats.recomputed_tokens
        assert caplog.text.count("cannot be swapped") == 1
