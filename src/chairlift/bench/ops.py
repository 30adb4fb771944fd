"""Where a step's time goes: for each kind of op, in a few typical steps."""

import random
from collections import defaultdict
from contextlib import closing

import numpy as np

from chairlift.backends.fusion import Call
from chairlift.backends.native.backend import NativeBackend
from chairlift.bench.experiment import Row
from chairlift.cache.layout import blocks_for
from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.graph.graph import Graph
from chairlift.graph.work import count_weights
from chairlift.scheduling.batch import trial_batch
from chairlift.scheduling.shape import Shape

# Sequences, the tokens that each has cached, and the rows that each adds.
STEPS = {
    "prefill 256": (1, 0, 256),
    "prefill 256 after 2,000": (1, 2000, 256),
    "decode 1": (1, 150, 1),
    "decode 16": (16, 150, 1),
    "decode 1 after 7,000": (1, 7000, 1),
}


def time_ops(graph: Graph, options: EngineOptions, repeats: int, seed: int) -> list[Row]:
    """Steps beyond the model's context are left out. Attention reads a cache of zeros."""
    steps = {name: step for name, step in STEPS.items() if sum(step[1:]) <= graph.context}
    if not steps:
        raise OptionError(f"a context of {graph.context} tokens is too short for any of the steps")
    footprint, rng, table = NativeBackend.footprint(graph, options), random.Random(seed), []
    layout = footprint.layout
    largest = max(
        n * layout.capacity(blocks_for(start + rows)) for n, start, rows in steps.values()
    )
    blocks = largest // layout.block_bytes
    with closing(NativeBackend(graph, footprint, blocks, graph.context)) as backend:
        for pool in backend.pools:
            pool.fill(0)  # untouched pages would all be one page, and always in the cache
        for name, (count, start, rows) in steps.items():
            runs = []
            for _ in range(repeats):
                tokens = (
                    rng.choices(range(graph.vocabulary), k=start + rows) for _ in range(count)
                )
                backend.execute(
                    trial_batch(Shape(), ((each, start) for each in tokens), layout, blocks)
                )
                runs.append(backend.latest_calls())
            table += [{"step": name} | row for row in _by_kind(runs)]
    return table


def _by_kind(runs: list[list[tuple[Call, float, int]]]) -> list[Row]:
    seconds = np.median([[taken for _, taken, _ in run] for run in runs], axis=0)
    kinds = defaultdict(list)
    for (call, _, tasks), taken in zip(runs[-1], seconds.tolist(), strict=True):
        kinds[_label(call)].append((taken, tasks))
    return [
        {
            "op": label,
            "calls": len(calls),
            "ms": 1000 * (total := sum(taken for taken, _ in calls)),
            "share": total / float(seconds.sum()),
            "tasks": min(tasks for _, tasks in calls),
        }
        for label, calls in kinds.items()
    ]


def _label(call: Call) -> str:
    if not call.parts:
        return type(call.core).__name__.lower()
    inputs = call.parts[0].x.width
    return f"linear {inputs} to {count_weights(call.parts) // inputs}"
