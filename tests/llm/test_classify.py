import asyncio
import math

import numpy as np
import pandas as pd
import pytest
from checkpoints import TEMPLATE, edited, oracle_logprobs

from chairlift import LLM, AsyncLLM, RequestError
from chairlift.engine.rounds import run_one
from chairlift.labelling import language as module
from chairlift.labelling.calibration import softmax
from chairlift.labelling.language import LanguageScorer
from chairlift.labelling.problem import Example, Problem

# The tiny tokenizer has a token for each byte, so these fork at three depths.
LABELS = ["card", "card lost", "card late", "cash", "zebra", "é" * 40]
EXAMPLES = [("where is it", "card late"), ("no notes came out", "cash")]
PROMPTS = [f"message {i} " * (1 + i) for i in range(6)]


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, weights="float32", threads=1, slots=4) as llm:
        yield llm


def scorer(llm, labels, examples=(), **more):
    problem = Problem(labels=dict.fromkeys(labels, ""), **more)
    return LanguageScorer(llm.inputs, problem, [Example(text, (x,)) for text, x in examples])


def constrained(model, prompt, spellings):
    """Each label's log-probability for a sampler that may only spell labels, token by token."""
    scores = []
    for own in spellings:
        chances, score = oracle_logprobs(model, prompt + own).double().exp()[len(prompt) - 1 :], 0
        for at in range(len(own) + 1):
            rivals = [other for other in spellings if other[:at] == own[:at]]
            ways = {other[at]: float(chances[at, other[at]]) for other in rivals if other[at:]}
            if own[:at] in rivals:
                ways[None] = 1 - sum(ways.values())
            score += math.log(ways[own[at] if own[at:] else None] / sum(ways.values()))
        scores.append(score)
    return scores


def test_probabilities_are_transformers_own_less_the_bias(llm, variant, monkeypatch):
    monkeypatch.setattr(module, "_NEGLIGIBLE", -1)
    monkeypatch.setattr(module, "_ALTERNATIVES", 100)  # so that some ways need a job of their own
    model, classifier = variant("llama3")[1], scorer(llm, LABELS)
    spellings = [llm.inputs.encode(label, False) for label in LABELS]
    row, *blanks = (
        constrained(model, classifier.encode(text), spellings)
        for text in ("Hello", "N/A", "[MASK]", "...")
    )

    def found():
        return softmax(run_one(llm.engine, classifier.score(classifier.encode("Hello"))))

    assert found() == pytest.approx([*map(math.exp, row)], rel=1e-3)
    run_one(llm.engine, classifier.calibrate())
    odds = [math.exp(own - sum(bias) / 3) for own, *bias in zip(row, *blanks, strict=True)]
    assert found() == pytest.approx([each / sum(odds) for each in odds], rel=1e-3)


def test_a_language_models_label_depends_on_no_other_row(llm, tiny):
    together = llm.classify(PROMPTS, LABELS, examples=EXAMPLES)
    assert len({tuple(found.probabilities.values()) for found in together}) == len(PROMPTS)
    for found in together:
        assert [*found.probabilities] == LABELS
        assert sum(found.probabilities.values()) == pytest.approx(1)
        assert found.probabilities[found.label] == max(found.probabilities.values())
    with AsyncLLM(tiny, weights="float32", threads=1, slots=4) as other:
        assert (
            asyncio.run(other.classify(PROMPTS[::-1], LABELS, examples=EXAMPLES)) == together[::-1]
        )
    with LLM(tiny, weights="float32", threads=1, slots=1, prefix_cache=False) as llm:
        assert llm.classify(PROMPTS[3], LABELS, examples=dict(EXAMPLES)) == together[3:4]


@pytest.mark.parametrize("system", ["a", "a" * 14])
def test_only_a_rows_own_tokens_are_computed(smol, system):
    llm, text = smol, "The soup was cold, and so was the waiter."
    examples = {"Superb.": "happy", "Awful.": "sad to say"}
    classifier = scorer(llm, examples.values(), examples.items(), system=" ".join(system))
    run_one(llm.engine, classifier.score(classifier.encode("Lovely.")))
    prompt, counters = classifier.encode(text), llm.loaded.runner.scheduler.counters
    before = counters.prompt_tokens - counters.cached_tokens, counters.generated_tokens
    assert run_one(llm.engine, classifier.score(prompt)).shape == (2,)
    own = llm.inputs.encode(f"{text}<|im_end|>\n<|im_start|>assistant\n", False)
    assert counters.prompt_tokens - counters.cached_tokens == before[0] + len(own)
    assert counters.generated_tokens == before[1] + 1


def test_only_labels_that_an_embedder_leaves_in_doubt_are_put_to_the_model(llm):
    language = scorer(llm, LABELS)
    prompt = language.encode("Hello")

    def asked(*contenders):
        known = np.array([0.0 if label in contenders else -50.0 for label in LABELS])
        before = llm.stats.generated_tokens
        scores = run_one(llm.engine, language.score(prompt, known, 0.01))
        assert LABELS[scores.argmax()] in contenders
        return llm.stats.generated_tokens - before

    assert 0 == asked("cash") < asked("cash", "zebra") <= asked(*LABELS)


def test_examples_may_be_a_table_and_need_not_fit_the_context(llm, capsys):
    pairs = [("where is it", "0"), ("no notes came out", "1")]
    expected = llm.classify(PROMPTS, ["0", "1"], examples=pairs)
    table = pd.DataFrame({"Label": [0, 1], "body": [text for text, _ in pairs]})
    assert llm.classify(pd.Series(PROMPTS), examples=table, progress=True) == expected
    assert "6/6" in capsys.readouterr().err
    assert (
        llm.classify(PROMPTS, examples=[*pairs, ("long " * 999, "0")], priors="equal") == expected
    )
    assert repr(expected[0]).startswith("Classification(label='") and len(repr(expected[0])) < 50


def test_priors_and_the_examples_shares_weigh_the_labels(llm):
    def odds(**more):
        found = llm.classify("Hi", ["yes", "no"], **more)[0].probabilities
        return found["yes"] / found["no"]

    counts = pd.Series(["yes"] * 9 + ["no"]).value_counts()
    assert odds(priors=counts) == pytest.approx(9 * odds(), rel=0.01)
    examples = [("a", "yes")] * 7 + [("b", "no")]
    equal = odds(examples=examples, priors="equal")
    assert odds(examples=examples) == pytest.approx((7 + 2) / (1 + 2) * equal, rel=0.01)


def test_stated_shares_are_met_whatever_the_models_bias(llm):
    prompts = [f"{i * 7919 % 1000}" for i in range(40)]
    found = llm.classify(prompts, ["yes", "no"], priors={"yes": 0.3, "no": 0.7})
    assert np.mean([x.probabilities["yes"] for x in found]) == pytest.approx(0.3, abs=0.03)


def test_a_language_model_gives_each_of_several_labels_a_probability(llm):
    examples = [("a. b", ["yes", "no"]), ("c", "no"), ("d", [])]
    (found,) = llm.classify("One. Two.", ["yes", "no", "hm"], examples=examples, multi_label=True)
    assert all(0 < chance < 1 for chance in found.probabilities.values())
    assert {*found.labels} == {x for x, chance in found.probabilities.items() if chance >= 0.5}


def test_reasoning_that_the_template_opens_is_closed_before_the_label(tiny, tmp_path):
    thinker = edited(tiny, tmp_path, "tokenizer_config.json", chat_template=TEMPLATE + "<think>")
    with LLM(thinker, threads=1) as llm:
        prompt = scorer(llm, ["yes", "no"]).encode("Hi")
    assert llm.detokenize(prompt).endswith("<assistant><think></think>\n\n")


@pytest.mark.parametrize(
    ("prompts", "labels", "examples", "named"),
    [
        (["a"], "yes,no", None, "a list of texts"),
        (["a"], ["yes"], None, "from 2 to 1,024"),
        (["a"], map(str, range(1025)), None, "from 2 to 1,024"),
        (["a"], ["yes", "yes"], None, "twice"),
        (["a"], ["yes", " "], None, "must be text"),
        (["a"], {"yes": 1, "no": None}, None, "must be text, not 1"),
        (["a"], ["yes", "no"], [("b", "maybe")], "one of the labels"),
        (["a"], ["yes", "no"], [("b", None)], "example 0 must be a pair"),
        (["a"], None, None, "needs labels, or examples"),
        (["a"], None, pd.DataFrame({"a": ["x"], "b": ["y"]}), "needs the column label"),
        (["a"], ["yes", "no" * 1000], None, "with these labels and examples"),
        (["a", "b" * 2000], ["yes", "no"], None, "prompt 1: the prompt is too long"),
        (["a", 5], ["yes", "no"], None, "prompt 1: a prompt to label must be text"),
        ({"text": ["a"]}, ["yes", "no"], None, "must be a list"),
    ],
)
def test_refusals(llm, prompts, labels, examples, named):
    with pytest.raises(RequestError, match=named):
        llm.classify(prompts, labels, examples=examples)
