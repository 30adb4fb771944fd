"""The native lowering against the interpreter, on graphs that no family makes yet."""

import random
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from helpers import random_prompts

from chairlift import BatchingKvCache, KvCache
from chairlift.backends.fusion import fuse
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.reference.interpreter import Interpreter
from chairlift.checkpoint.tensor import Tensor
from chairlift.config import EngineOptions
from chairlift.graph import ops
from chairlift.graph.graph import Graph
from chairlift.models.model import load_model
from chairlift.scheduling.batch import trial_batch
from chairlift.scheduling.shape import Shape

WIDTH = 48


def random_graph(rng, folder):
    """Every op takes its inputs from among the last few, so that results have several readers."""
    attentions, names, values = [], count(), np.random.default_rng(rng.randrange(999))

    def tensor(*shape):
        path = folder / str(next(names))
        values.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype("<f4").tofile(path)
        return Tensor(path, "F32", shape, 0)

    def some():
        return rng.choice(made[-3:])

    def norm(x, width=WIDTH):
        return ops.Norm(x, width, rng.choice([None, tensor(width)]), 1e-5)

    def linear(x):
        return ops.Linear(x, tensor(WIDTH, WIDTH), rng.choice([None, tensor(WIDTH)]))

    def attention(q, k, v):
        sinks = rng.choice([None, tensor(WIDTH // 16)])
        attentions.append(ops.Attention(q, k, v, 16, 0.2, None, rng.choice([None, 7]), sinks))
        return attentions[-1]

    def shared(x):
        return x + replace(attentions[-1], q=x, owner=attentions[-1])

    def conv(x):
        return ops.Conv(x, tensor(WIDTH, 1, rng.choice([2, 4])), rng.choice([None, tensor(WIDTH)]))

    def delta_rule(x):
        qkv, decay, beta = (ops.Linear(x, tensor(n, WIDTH)) for n in (WIDTH + 40, 4, 4))
        return norm(
            ops.DeltaRule(qkv, decay, beta, 2, 10, tensor(4), tensor(4), rng.random() < 0.5), 12
        )

    def experts(x):
        total, chosen = rng.choice([(5, 2), (5, 2), (1, 1)])
        routes = ops.Route(some(), tensor(total, WIDTH), chosen, renormalise=rng.random() < 0.5)
        shapes = [(20, WIDTH), (20, WIDTH), (WIDTH, 20)]
        return ops.Experts(
            x, routes, *(tuple(tensor(*s) for _ in range(total)) for s in shapes), "gelu"
        )

    made = [ops.Embed(table := tensor(256, WIDTH), scale=7.0)]
    made.append(attention(*made * 3))
    choices = [
        norm,
        linear,
        experts,
        shared,
        conv,
        delta_rule,
        lambda x: ops.Activate(conv(x), "silu") * some(),
        lambda x: x * ops.Activate(ops.Linear(some(), tensor(1, WIDTH)), "sigmoid"),
        lambda x: x + ops.Lookup(tensor(256, 100), range(7, 7 + WIDTH), 3.0),
        lambda x: linear(x) + linear(x) * tensor(1),
        lambda x: x * 0.7,
        lambda x: x + some(),
        lambda x: norm(x * some()),
        lambda x: ops.Activate(x, rng.choice(["silu", "gelu"])),
        lambda x: norm(ops.Activate(linear(x), "silu") * linear(x)),
        lambda x: attention(norm(linear(x), 16), linear(x), linear(x)),
        lambda x: attention(norm(x), linear(some()), some()),
    ]
    for _ in range(25):
        made.append(rng.choice(choices)(made[-1]))
    return Graph(ops.Logits(norm(made[-1]), table, scale=0.5, cap=rng.choice([None, 1.0])), 64)


@pytest.mark.parametrize("seed", range(30))
def test_any_arrangement_of_ops_runs_natively(tmp_path, seed):
    graph, (tokens,) = random_graph(random.Random(seed), tmp_path), random_prompts([40])
    interpreter = Interpreter(graph, 64)
    caches = [BatchingKvCache(1) for _ in range(interpreter.layers)]
    for cache in caches:
        cache.add_request(KvCache(), 0)
    states = {op: np.zeros((1, op.width * op.history), "f") for op in graph.each(ops.Conv)}
    states |= {op: np.zeros((1, op.width * op.key_dim), "f") for op in graph.each(ops.DeltaRule)}
    hidden = interpreter.forward(np.array([tokens]), np.zeros(1), caches, states)
    expected = interpreter.logits(hidden)[0]
    footprint = NativeBackend.footprint(graph, EngineOptions(weights="float32", threads=2))
    backend = NativeBackend(graph, footprint, 2, 64)
    for scoring, rows in [(True, 40), (False, 1)]:
        logits = backend.logits(trial_batch(Shape(), [(tokens, 0)], footprint.layout, 2, scoring))
        np.testing.assert_allclose(logits, expected[-rows:], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "calls"), [("llama-biased", 5), ("phi3", 5), ("granitemoe", 5), ("gemma3", 7)]
)
def test_a_layer_is_fused_into_few_calls(variant, name, calls):
    assert sum(map(len, fuse(load_model(variant(name)[0]).graph))) == 2 + 2 * calls
