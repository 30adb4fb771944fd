import asyncio
import math

import pytest
from checkpoints import TEMPLATE, edited, oracle_logprobs

from chairlift import LLM, RequestError
from chairlift.engine.rounds import run_one
from chairlift.llm import classify as module
from chairlift.llm.classify import Classifier, classify, classify_async

# The tiny tokenizer has a token for each byte, so these fork at three depths.
LABELS = ["card", "card lost", "card late", "cash", "zebra", "é" * 40]
EXAMPLES = [("where is it", "card late"), ("no notes came out", "cash")]
PROMPTS = [f"message {i} " * (1 + i) for i in range(6)]


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, weights="float32", threads=1, slots=4) as llm:
        yield llm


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
    model, classifier = variant("llama3")[1], Classifier(llm.inputs, LABELS)
    spellings = [llm.inputs.encode(label, False) for label in LABELS]
    row, *blanks = (
        constrained(model, classifier.encode(text), spellings)
        for text in ("Hello", "N/A", "[MASK]", "...")
    )

    def found():
        return [
            *run_one(
                llm.engine, classifier.score(classifier.encode("Hello"))
            ).probabilities.values()
        ]

    assert found() == pytest.approx([*map(math.exp, row)], rel=1e-3)
    run_one(llm.engine, classifier.calibrate())
    odds = [math.exp(own - sum(bias) / 3) for own, *bias in zip(row, *blanks, strict=True)]
    assert found() == pytest.approx([each / sum(odds) for each in odds], rel=1e-3)


def test_a_rows_label_depends_on_no_other_row(llm, tiny):
    together = classify(llm.engine, llm.inputs, PROMPTS, LABELS, EXAMPLES)
    assert len({tuple(found.probabilities.values()) for found in together}) == len(PROMPTS)
    for found in together:
        assert [*found.probabilities] == LABELS
        assert sum(found.probabilities.values()) == pytest.approx(1)
        assert found.probabilities[found.label] == max(found.probabilities.values())
    assert (
        asyncio.run(classify_async(llm.engine, llm.inputs, PROMPTS[::-1], LABELS, EXAMPLES))
        == together[::-1]
    )
    with LLM(tiny, weights="float32", threads=1, slots=1, prefix_cache=False) as llm:
        assert classify(llm.engine, llm.inputs, PROMPTS[3], LABELS, dict(EXAMPLES)) == together[3:4]


@pytest.mark.parametrize("system", ["a", "a" * 14])
def test_only_a_rows_own_tokens_are_computed(smol, system):
    llm, text = smol, "The soup was cold, and so was the waiter."
    examples = {"Superb.": "happy", "Awful.": "sad to say"}
    classifier = Classifier(llm.inputs, examples.values(), examples, system=" ".join(system))
    run_one(llm.engine, classifier.score(classifier.encode("Lovely.")))
    prompt, counters = classifier.encode(text), llm.loaded.runner.scheduler.counters
    before = counters.prompt_tokens - counters.cached_tokens, counters.generated_tokens
    assert run_one(llm.engine, classifier.score(prompt)).label in ("happy", "sad to say")
    own = llm.inputs.encode(f"{text}<|im_end|>\n<|im_start|>assistant\n", False)
    assert counters.prompt_tokens - counters.cached_tokens == before[0] + len(own)
    assert counters.generated_tokens == before[1] + 1


def test_reasoning_that_the_template_opens_is_closed_before_the_label(tiny, tmp_path):
    thinker = edited(tiny, tmp_path, "tokenizer_config.json", chat_template=TEMPLATE + "<think>")
    with LLM(thinker, threads=1) as llm:
        inputs = llm.inputs
        prompt = Classifier(inputs, ["yes", "no"]).encode("Hi")
    assert inputs.detokenize(prompt).endswith("<assistant><think></think>\n\n")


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
        (["a"], ["yes", "no"], [("b", "no")] * 4001, "4,000"),
        (["a"], ["yes", "no"], [("b" * 2000, "no")], "with these labels and examples"),
        (["a", "b" * 2000], ["yes", "no"], None, "prompt 1: the prompt is too long"),
        (["a", 5], ["yes", "no"], None, "prompt 1: a prompt to label must be text"),
        ({"text": ["a"]}, ["yes", "no"], None, "must be a list"),
    ],
)
def test_refusals(llm, prompts, labels, examples, named):
    with pytest.raises(RequestError, match=named):
        classify(llm.engine, llm.inputs, prompts, labels, examples)
