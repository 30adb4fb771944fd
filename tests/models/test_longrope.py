"""Phi-3's RoPE, whose long factors change the answer to a short prompt too."""

import json

import checkpoints
import pytest

from chairlift.config import EngineOptions
from chairlift.graph.ops import Attention
from chairlift.loading.sizing import longest_context
from chairlift.models.model import load_model


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    model = checkpoints.random_model(*checkpoints.LONGROPE)
    return checkpoints.save(model, tmp_path_factory.mktemp("phi"))


def test_the_long_context_has_to_be_asked_for(phi, tiny):
    graph, other = load_model(phi).graph, load_model(tiny).graph
    assert longest_context(graph, EngineOptions()) == 64
    assert longest_context(graph, EngineOptions(max_model_len=65)) == graph.context > 64
    assert longest_context(other, EngineOptions()) == other.context


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_older_names_mean_longrope(phi, tmp_path, name):
    def angles(folder):
        rope = load_model(folder).graph.each(Attention)[0].rope
        return rope.build(64), rope.build(65)

    settings = json.loads((phi / "config.json").read_text())["rope_parameters"]
    del settings["rope_type"]
    older = checkpoints.edited(phi, tmp_path, rope_scaling=settings | {"type": name})
    assert angles(older) == angles(phi)
