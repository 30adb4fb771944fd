"""The arithmetic, on made-up vectors and scores whose truth is known."""

import numpy as np
import pytest

from chairlift.labelling import vector_model
from chairlift.labelling.calibration import estimated_shares, fit, matching_offsets, softmax
from chairlift.labelling.multi import parts_of
from chairlift.labelling.problem import Surroundings
from chairlift.labelling.sample import sample_of, sampled_positions
from chairlift.labelling.vector_model import VectorModel, unit

NO_CATCH_ALL = np.zeros(3, bool)


def clusters(count, seed=0):
    rng, truths = np.random.default_rng(seed), np.arange(count) % 3
    return unit(np.eye(16)[truths] + 0.3 * rng.normal(size=(count, 16))), truths


def scored(shares, rows=4000, lead=2.0):
    """Scores that are the logs of true likelihoods."""
    rng = np.random.default_rng(0)
    truths = rng.choice(len(shares), rows, p=shares)
    return lead * (
        lead * np.eye(len(shares))[truths] + rng.normal(size=(rows, len(shares)))
    ), truths


def test_a_held_out_score_is_that_of_a_model_fitted_without_the_example():
    (names, _), (vectors, truths) = clusters(3, seed=1), clusters(12)
    marks = np.eye(3, dtype=bool)[truths]

    def model(kept):
        return VectorModel(names, vectors[kept], marks[kept], vectors[:0], NO_CATCH_ALL, False)

    for left in range(12):
        without = model(np.arange(12) != left).scores(vectors[[left]])[0]
        assert model(slice(None)).held_out[left] == pytest.approx(without, abs=0.02)


def test_examples_beyond_the_landmarks_still_teach(monkeypatch):
    monkeypatch.setattr(vector_model, "_LANDMARKS", 12)
    monkeypatch.setattr(vector_model, "_AT_ONCE", 100)
    (vectors, truths), (rows, wanted) = clusters(600), clusters(300, seed=1)
    truths[:12] = (truths[:12] + 1) % 3  # so the landmarks alone would mislead
    names = unit(np.eye(16)[13:])
    model = VectorModel(names, vectors, np.eye(3, dtype=bool)[truths], rows[:0], NO_CATCH_ALL)
    assert np.mean(model.ridge(rows).argmax(1) == wanted) > 0.9


def test_rows_with_no_label_improve_poor_names():
    (names, _), (rows, truths) = clusters(3, seed=3), clusters(600)

    def right(sample):
        model = VectorModel(names, rows[:0], np.zeros((0, 3), bool), sample, NO_CATCH_ALL)
        return np.mean(model.scores(rows).argmax(1) == truths)

    assert right(rows) > right(rows[:0]) + 0.03


def test_a_text_that_is_near_no_label_gets_the_catch_all():
    names, sample = np.eye(16)[:3], unit(np.eye(16)[[0, 1] * 20] + 0.1)
    far = unit(np.eye(16)[[9]] + 0.1 * np.eye(16)[0])

    def labels(catch_alls):
        model = VectorModel(names, names[:0], np.zeros((0, 3), bool), sample, catch_alls)
        return model.scores(np.vstack([far, sample[:2]])).argmax(1).tolist()

    assert labels(np.array([False, False, True])) == [2, 0, 1]
    assert labels(NO_CATCH_ALL) == [0, 0, 1]


def test_a_fit_undoes_a_scale_and_a_bias_and_gives_noise_no_weight():
    scores, truths = scored([0.7, 0.2, 0.1])
    noise = np.random.default_rng(1).normal(size=scores.shape)
    found = fit([4 * (scores + np.array([1, 0, -1])), noise], [1.0, 1.0], truths)
    assert found.weights == pytest.approx([0.25, 0], abs=0.06)
    assert found.offsets == pytest.approx([-1, 0, 1], abs=0.2)


def test_guessing_the_commonest_label_has_a_low_recall():
    scores, truths = scored([0.93, 0.07], lead=0.01)
    found = fit([scores], [1.0], truths)
    assert found.accuracy > 0.9 and found.recall == 0.5


def test_the_words_that_prompts_share_are_found():
    prompts = [f"Which city? Text: The {x}.\nAnswer:" for x in ("one", "other", "last", "first")]
    assert Surroundings.shared_by(prompts) == ("Which city? Text: ", "\nAnswer:")
    assert Surroundings.shared_by(prompts[:2]) == ("", "")
    assert Surroundings.shared_by([f"I want {x}." for x in "abcd"]) == ("", "")


def test_a_skew_is_found_and_a_small_bias_is_not_taken_for_one():
    equal = np.ones(3) / 3
    skewed = estimated_shares(scored([0.85, 0.1, 0.05])[0], equal, steps=3)
    assert skewed == pytest.approx([0.85, 0.1, 0.05], abs=0.05)
    biased = scored(equal)[0] + np.array([1, 0, 0])
    assert estimated_shares(biased, equal, steps=3) == pytest.approx(equal)


def test_offsets_meet_the_stated_shares_but_overturn_no_sure_answer():
    shares = np.array([0.85, 0.1, 0.05])
    scores = scored(shares)[0] + np.array([0, 2, 0])
    assert softmax(scores + matching_offsets(scores, shares)).mean(0) == pytest.approx(shares, 0.02)
    sure = 12 * np.eye(3)[[1] * 100]
    assert (sure + matching_offsets(sure, shares)).argmax(1).tolist() == [1] * 100


@pytest.mark.parametrize("count", [1025, 2048, 10240, 10**6])
def test_a_sample_follows_neither_the_order_nor_a_period_of_the_rows(count):
    positions = np.array([*sampled_positions(count)])
    assert 700 < len(positions) <= 1024 and 0 <= positions.min() <= positions.max() < count
    assert np.mean(positions % 2) == pytest.approx(0.5, abs=0.05)
    assert np.mean(positions < count / 10) == pytest.approx(0.1, abs=0.02)


def test_a_samples_start_is_a_sample_and_its_size_is_bounded():
    texts = ["same"] * 500 + [f"row {i}" for i in range(500)]
    assert sample_of(texts) == sample_of(texts[::-1])
    assert 35 < sample_of(texts)[:100].count("same") < 65
    assert sum(map(len, sample_of(f"{i} " * 10**4 for i in range(1000)))) <= 2**19


def test_a_text_is_parted_into_sentences_and_long_clauses():
    text = "It cost 3.50. Why? My card is lost and the app will not open\nSalt and pepper"
    clauses = ["My card is lost", "the app will not open"]
    assert parts_of(text) == ["It cost 3.50.", "Why?", *clauses, "Salt and pepper"]
    assert len(parts := parts_of("Yes. " * 1000)) <= 32 and " ".join(parts).count("Yes") == 1000
