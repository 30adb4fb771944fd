"""What real models answer. The texts are model-written and model-labelled."""

import csv
import json
import logging
from itertools import product

import numpy as np
import pytest
from apis import prepare_rows_here
from checkpoints import SMOL
from encoders import E5, MARCO, MINILM

from chairlift import LLM, RequestError
from chairlift.cli import main
from chairlift.config import DEFAULT_MODEL
from chairlift.labelling import defaults
from chairlift.labelling.problem import Problem

TOPICS = {
    "weather": ["Heavy rain is coming", "It will snow", "A storm is forecast", "It stays sunny"],
    "cooking": ["Fry the onions", "Bake a cake", "Simmer the soup", "Roast the potatoes"],
    "football": ["The striker scored", "Our team won the cup", "A penalty kick", "The match ends"],
}
WHEN = ["today", "tonight", "on Monday", "at noon", "later", "this week", "soon", "again"]
GERMAN = ["Morgen regnet es den ganzen Tag.", "Die Zwiebeln in heißer Butter anbraten."]


def rows(*counts):
    """So many of each topic."""
    return [
        (f"{text} {when}.", topic)
        for topic, count in zip(TOPICS, counts, strict=True)
        for when, text in [*product(WHEN, TOPICS[topic])][:count]
    ]


def right(llm, pairs, labels=tuple(TOPICS), **more):
    found = llm.classify([text for text, _ in pairs], labels, **more)
    return np.mean([each.label == truth for each, (_, truth) in zip(found, pairs, strict=True)])


@pytest.fixture(scope="module")
def embedder():
    with LLM(MINILM, threads=1) as llm:
        yield llm


@pytest.fixture
def small_default(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "chairlift")
    monkeypatch.setenv("CHAIRLIFT_WEIGHTS", "bf16")  # which needs no fitting
    for module in ("config", "labelling.defaults"):
        monkeypatch.setattr(f"chairlift.{module}.DEFAULT_MODEL", SMOL)


@pytest.fixture
def job(tmp_path, monkeypatch, capsys):
    """Gives the report, and the output's bytes."""
    prepare_rows_here(monkeypatch)

    def run(pairs, *flags, output="out.csv", status=0):
        with (tmp_path / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "truth"), *pairs])
        words = ["batch", tmp_path / "in.csv", "-o", tmp_path / output, "--threads", 1, "--json"]
        words += ["--prompt", "Sort this: {text}", "--labels", ",".join(TOPICS), "--truth", "truth"]
        assert main(list(map(str, [*words, *flags]))) == status
        out, errors = capsys.readouterr()
        return (json.loads(out), (tmp_path / output).read_bytes()) if out else errors

    return run


def test_an_embedder_labels_by_names_by_descriptions_or_by_examples(embedder):
    assert right(embedder, rows(4, 4, 4)) == 1
    coded = [(text, f"x{[*TOPICS].index(topic)}") for text, topic in rows(8, 8, 8)]
    described = dict(zip(["x0", "x1", "x2"], TOPICS, strict=True))
    assert right(embedder, coded, described) == 1
    assert right(embedder, coded[1::2], None, examples=coded[::2]) > 0.9
    assert right(embedder, coded, [*described]) < 0.9


def test_a_label_with_no_example_is_named_and_still_given(embedder, caplog):
    caplog.set_level(logging.INFO, "chairlift")
    assert right(embedder, rows(0, 0, 4), examples=rows(12, 12, 0)) >= 0.5
    assert "no example has 'football'" in caplog.text and "taken to be equal" in caplog.text


def test_an_embedder_reads_past_its_context(embedder):
    text = "It will snow and rain all day. " * 25 + "Fry the onions and simmer the soup. " * 100
    assert embedder.classify(text, TOPICS.keys())[0].label == "cooking"


def test_a_resumed_job_keeps_its_estimate_of_the_shares(job, tmp_path):
    pairs = rows(32, 4, 2)
    report, whole = job(pairs, "--model", MINILM, output="whole.csv")
    assert report["method"]["shares"]["weather"] > 0.7 and report["accuracy"]["mean_recall"] == 1
    assert report["first_prompt"] == "[CLS] heavy rain is coming today. [SEP]"
    job(pairs, "--model", MINILM, "--limit", 3)
    assert job(pairs, "--model", MINILM)[1] == whole

    job(pairs, "--model", MINILM, "--limit", 3, "--overwrite")
    recorded = json.loads((manifest := tmp_path / "out.csv.job").read_text())
    recorded["method of labelling"]["offsets"] = [0, 99, 0]
    manifest.write_text(json.dumps(recorded, indent=1))
    assert job(pairs, "--model", MINILM)[0]["labels"]["cooking"] == len(pairs) - 3


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_a_row_gets_every_label_that_fits_and_perhaps_none(job, output):
    pairs = [
        ("Heavy rain is forecast. Then we cook a soup.", "weather; cooking"),
        ("Our team won the football cup.", "football"),
        ("The invoice is overdue.", "[]"),
    ]
    report, written = job(pairs, "--model", MINILM, "--multi-label", output=output)
    assert report["accuracy"]["right"] == 3 and set(report["labels"].values()) == {1}
    if output == "out.jsonl":
        first = json.loads(written.splitlines()[0])
        assert [*first][2:] == ["answer", *TOPICS, "error", "line"]
        assert first["football"] < 0.1 and min(first["weather"], first["cooking"]) > 0.5


def test_examples_teach_labels_that_share_a_sentence(embedder):
    def marked(pairs):
        urgent = [(f"Urgent, hurry: {text}", [topic, "urgent"]) for text, topic in pairs]
        return [*urgent, *((text, [topic]) for text, topic in pairs)]

    pairs = marked(rows(12, 12, 12)[::3])
    found = embedder.classify(
        [text for text, _ in pairs], examples=marked(rows(12, 12, 12)[1::3]), multi_label=True
    )
    assert np.mean([{*x.labels} == {*y} for x, (_, y) in zip(found, pairs, strict=True)]) > 0.7


def test_the_default_models_suit_the_language_and_the_labels():
    english = [text for text, _ in rows(8, 8, 8)]
    few, many = (Problem(labels=dict.fromkeys(map(str, range(n)), "")) for n in (2, 17))
    assert defaults.default_models(few, [*english, GERMAN[0]]) == [DEFAULT_MODEL, MINILM]
    for foreign in (GERMAN, ["¿Dónde está mi tarjeta nueva?"], ["Где моя карта?"], ["我的卡在哪"]):
        assert defaults.default_models(few, foreign)[1] == defaults.MULTILINGUAL_EMBEDDER
    terse = ["Wifi dongle unresponsive", "VPN login timeout", "Nespresso descaling kit"]
    assert defaults.default_models(few, terse)[1] == MINILM
    many = Problem(labels=many.labels, examples=[("a", ("0",))] * 17)
    assert defaults.default_models(many, english) == [MINILM]


@pytest.mark.slow
def test_an_embedder_whose_vectors_are_all_alike_is_as_sure_as_another():
    with LLM(E5, threads=1) as llm:
        found = llm.classify([text for text, _ in rows(4, 4, 4)], TOPICS.keys())
    assert np.mean([each.confidence for each in found]) > 0.75


@pytest.mark.slow
def test_a_reranker_is_refused():
    with LLM(MARCO, threads=1) as llm, pytest.raises(RequestError, match="is a reranker"):
        llm.classify("Hi", ["a", "b"])


@pytest.mark.slow
def test_with_no_model_each_row_goes_to_the_one_that_suits_it(small_default, caplog):
    with LLM(threads=1) as llm, LLM(SMOL, threads=1) as named:
        reviews = ["The plot drags.", "A fine cast.", "I left early.", "Worth the ticket."]
        tones = ["positive", "negative"]
        assert llm.classify(reviews, tones) == named.classify(reviews, tones)
        assert "since the embedder cannot tell these apart" in caplog.text

        def computed(*texts):
            before = llm.stats.generated_tokens
            found = llm.classify([*english, *texts], examples=rows(8, 8, 8))
            assert [each.label for each in found[:12]] == [topic for _, topic in rows(4, 4, 4)]
            return llm.stats.generated_tokens - before

        english = [text for text, _ in rows(4, 4, 4)]
        assert computed(GERMAN[0]) > computed() == computed("Bake some bread.")
        assert "the embedder, which gets 100% of 24 held-out examples right" in caplog.text


@pytest.mark.slow
def test_examples_that_the_embedder_fails_are_put_to_both_models(small_default, caplog):
    examples = [(text, "ab"[index // 5 % 2]) for index, (text, _) in enumerate(rows(10, 10, 10))]
    with LLM(threads=1) as llm:
        found = llm.classify([text for text, _ in rows(32, 0, 0)[10:]], examples=examples)
    assert "of 26 held-out examples, the embedder gets" in caplog.text
    assert np.mean([each.confidence for each in found]) < 0.75  # these labels mean nothing


@pytest.mark.slow
def test_a_job_keeps_the_models_that_it_began_with(small_default, job):
    pairs = [*rows(30, 4, 2), (GERMAN[0], "weather")]
    report, whole = job(pairs, output="whole.csv")
    assert report["method"]["embedder"] > report["method"]["language_model"] > 0
    job(pairs, "--limit", 3)
    assert "another choice of models" in job(pairs, "--model", SMOL, status=1)
    assert job(pairs)[1] == whole

    job(pairs, "--model", SMOL, "--limit", 3, "--overwrite")
    assert job(pairs)[0]["method"]["embedder"] == 0
