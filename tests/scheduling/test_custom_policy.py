"""A user's own policy: in the tables, in the simulator and on the engine."""

import json
import random
from statistics import fmean

import pytest
from helpers import ROOT, answer, greedy, random_prompts

from chairlift import LLM, ChairliftError, OptionError, Policy, simulate_workload
from chairlift.cli import main

SHORTEST = "examples.shortest_first:ShortestFirst"
PROFILE = ROOT / "examples" / "profile.json"


@pytest.fixture(autouse=True)
def in_the_clone(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT / "docs")  # so that the path is restored afterwards


class Whimsical(Policy):
    def __init__(self):
        self.rng = random.Random(0)

    def rank(self, sequence):
        return self.rng.random()

    def admits(self, running, slots, started):
        return not running or (len(running) < slots and self.rng.random() < 0.5)

    def choose(self, decoding, prefilling):
        everyone = decoding + prefilling
        some = self.rng.sample(everyone, self.rng.randint(1, len(everyone))) if everyone else []
        return [s for s in some if s.decoding], [s for s in some if not s.decoding]


def test_the_tables_show_it_beside_the_others(capsys):
    assert main(f"simulate --lengths 6,5,1,2,1 --slots 2 --json --policy {SHORTEST}".split()) == 0
    finish = {name: each["finish"] for name, each in json.loads(capsys.readouterr().out).items()}
    assert finish.keys() == {"static", "continuous", "interleaved", "ShortestFirst"}
    assert (finish["continuous"], finish["ShortestFirst"]) == ([6, 5, 6, 8, 7], [9, 6, 1, 3, 1])


def test_the_library_simulates_as_the_command_does(capsys):
    options = {"input": 16, "output": "4-128", "requests": 24, "slots": 2}
    usual, shortest = (
        simulate_workload(PROFILE, **options, policy=policy) for policy in ("continuous", SHORTEST)
    )
    assert shortest["first_token_p50_ms"] < 0.7 * usual["first_token_p50_ms"]
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert main(["simulate", f"--profile={PROFILE}", *flags, f"--policy={SHORTEST}", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["first_token_p50_ms"] == shortest["first_token_p50_ms"]


def test_a_record_is_replayed_with_its_own_options_unless_others_are_given(tmp_path):
    record, options = tmp_path / "run.jsonl", {"slots": 2, "max_gap_ms": 40, "prefill_budget": 99}
    ran = simulate_workload(PROFILE, input=200, requests=6, record=record, **options)
    assert simulate_workload(PROFILE, trace=record)["steps"] == ran["steps"]
    assert simulate_workload(PROFILE, trace=record, policy="static")["gap_max_ms"] > 40
    assert simulate_workload(PROFILE, trace=record, slots=6)["steps"] < ran["steps"]
    simulate_workload(PROFILE, requests=2, record=record, policy=SHORTEST)
    with pytest.raises(OptionError, match=r"ShortestFirst.*give a policy"):
        simulate_workload(PROFILE, trace=record)


def test_it_orders_a_real_engine(tiny):
    lengths = [9, 2, 7, 4]
    with LLM(tiny, slots=1, policy=SHORTEST, speculate="off") as llm:
        params = [greedy(length, ignore_eos=True) for length in lengths]
        results = llm.generate(random_prompts([5] * 4), params)
    results.sort(key=lambda result: result.timings.queued)
    assert [len(result.token_ids) for result in results] == sorted(lengths)


@pytest.mark.parametrize("policy", [Whimsical, Whimsical()])
def test_no_policy_changes_an_answer(tiny, policy):
    (stem,), params = random_prompts([40], seed=1), greedy(100, logprobs=1, ignore_eos=True)
    prompts = [stem + end for end in random_prompts(range(1, 60, 8))]
    with LLM(tiny) as llm:
        expected = list(map(answer, llm.generate(prompts, params)))
    with LLM(tiny, policy=policy, slots=4, prefill_budget=17, kv_cache_tokens=224) as llm:
        assert list(map(answer, llm.generate(prompts, params))) == expected
        assert llm.stats.preemptions


BROKEN = [
    ("rank", lambda self, sequence: None, "must return a finite number, not None"),
    ("rank", lambda self, sequence: float("nan"), "must return a finite number"),
    ("rank", lambda self, sequence: sequence.size, "a sequence has no size, only prompt_length"),
    ("rank", lambda self, sequence: setattr(sequence, "limit", 1), "cannot assign"),
    ("admits", lambda *_: True, "while all 2 slots were taken"),
    ("admits", lambda *_: None, "not None"),
    ("admits", lambda *_: False, "let nobody start"),
    ("choose", lambda self, decoding, prefilling: None, "must return two lists"),
    ("choose", lambda self, decoding, prefilling: ([], []), "chose nobody"),
    ("choose", lambda self, decoding, prefilling: (prefilling, decoding), "not in `decoding`"),
    ("choose", lambda self, decoding, prefilling: (decoding, prefilling * 2), "twice"),
]


@pytest.mark.parametrize(("method", "body", "said"), BROKEN)
def test_a_broken_rule_is_named(tiny, method, body, said):
    policy, said = type("Mine", (Policy,), {method: body}), f"Mine.{method} .*{said}"
    with pytest.raises(OptionError, match=said):
        simulate_workload(PROFILE, requests=3, slots=2, policy=policy)
    with LLM(tiny, slots=2, policy=policy) as llm, pytest.raises(ChairliftError, match=said):
        llm.generate(random_prompts([3] * 3), greedy(2))


def test_a_request_that_cannot_be_ranked_fails_alone(tiny):
    class Fragile(Policy):
        def rank(self, sequence):
            return 1 / (sequence.prompt_length - 1)

    with LLM(tiny, policy=Fragile) as llm:
        with pytest.raises(ChairliftError, match=r"Fragile\.rank raised ZeroDivisionError"):
            llm.generate(random_prompts([1]), greedy(2, stop=["x"]))
        assert llm.generate(random_prompts([2]), greedy(2))[0].token_ids


def test_the_gap_target_limits_a_step_that_the_streams_sit_out():
    class InTurns(Policy):
        prompts = False

        def choose(self, decoding, prefilling):
            self.prompts = bool(prefilling) and not (decoding and self.prompts)
            return ([], prefilling) if self.prompts else (decoding, [])

    figures = simulate_workload(PROFILE, workload="stall", policy=InTurns, max_gap_ms=50)
    assert figures["gap_max_ms"] < 50 + 2 * figures["gap_p50_ms"]


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ("fastest", "continuous, interleaved, static, or module:Class"),
        ("nowhere:Mine", "No module named 'nowhere'"),
        ("mine.py:Mine", "leave .py out"),
        (type("Mine", (Policy,), {"admit": lambda *_: True}), "did you mean admits"),
        ("json:Mine", "has no attribute 'Mine'"),
        ("json:JSONDecoder", "must be a subclass of chairlift.Policy"),
        (fmean, "must be a subclass of chairlift.Policy"),
    ],
)
def test_what_is_no_policy_is_refused_before_any_download(policy, said):
    with pytest.raises(OptionError, match=said):
        LLM("no/such-model", policy=policy)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"weights": "int4"}, "cannot vary"),
        ({"slot": 1}, "slots"),
        ({"rate": -1}, "rate"),
        ({"request": 1}, "mean requests"),
        ({"seed": -1}, "seed"),
    ],
)
def test_options_that_a_simulation_cannot_take(options, said):
    with pytest.raises(OptionError, match=said):
        simulate_workload(PROFILE, **options)
