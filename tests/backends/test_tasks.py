"""How a step's work is cut up: finely enough for many threads, and a shared prefix only once."""

from contextlib import closing

import pytest
from helpers import answer, greedy, random_prompts

from chairlift import LLM
from chairlift.backends.native.backend import NativeBackend
from chairlift.config import EngineOptions
from chairlift.graph.ops import Attention
from chairlift.models.model import load_model
from chairlift.scheduling.batch import trial_batch
from chairlift.scheduling.shape import Shape


@pytest.mark.parametrize(("context", "spans"), [(130, 1), (300, 2), (2000, 8)])
def test_one_stream_has_work_for_thirty_two_threads(smol_folder, context, spans):
    """Attention goes no finer than one of the nine heads over one span."""
    graph = load_model(smol_folder).graph
    footprint = NativeBackend.footprint(graph, EngineOptions(weights="int8", threads=32))
    with closing(NativeBackend(graph, footprint, 64, 2048)) as backend:
        backend.execute(trial_batch(Shape(), [([1] * context, context - 1)], footprint.layout, 64))
        _, *calls = backend.latest_calls()
        assert any(isinstance(call.core, Attention) for call, *_ in calls)
        for call, _, tasks in calls:
            assert tasks >= (min(9 * spans, 32) if isinstance(call.core, Attention) else 32)


def test_decodes_read_their_common_prefix_together(tiny):
    (stem,), params = random_prompts([800]), greedy(3, ignore_eos=True, logprobs=1)
    prompts, tasks, answers = [[*stem, own] for own in range(8)], [], []
    for sharing in (False, True):
        with LLM(tiny, weights="int8", prefix_cache=sharing, threads=1, policy="static") as llm:
            answers.append(list(map(answer, llm.generate(prompts, params))))
            calls = llm.loaded.runner.stepper.backend.latest_calls()
            tasks.append(next(n for call, _, n in calls if isinstance(call.core, Attention)))
    assert answers[0] == answers[1]
    assert tasks[1] / tasks[0] == (3 + 8) / (4 * 8)  # three spans are common, and one is their own
