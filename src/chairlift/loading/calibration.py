"""Where a cost model starts: a guess from the model's size, sharpened by a few trial steps."""

import random

from chairlift.backends.base import FLOATING, Backend, Footprint
from chairlift.config import BLOCK
from chairlift.graph.graph import Graph
from chairlift.graph.work import count_work
from chairlift.loading.sizing import Size
from chairlift.scheduling.batch import trial_batch
from chairlift.scheduling.cost import CostModel, Costs

# Typical of one core. They only have to be right within a factor of a few.
_BYTES_PER_SECOND = 15e9
_FLOAT_MACS = {
    "avx512": 120e9,
    "avx-vnni": 60e9,
    "avx2": 40e9,
    "neon": 25e9,
    "portable": 5e9,
    "numpy": 15e9,
}

_WARM_UP = [[1], [1], [24], [1, 1, 1, 1], [1]]  # the rows of each sequence in each step


def guess_costs(graph: Graph, footprint: Footprint) -> Costs:
    work, tail, layout = count_work(graph.body), count_work(graph.tail), footprint.layout
    bandwidth = _BYTES_PER_SECOND * min(footprint.threads, 4)
    macs = _FLOAT_MACS[footprint.isa] * footprint.threads
    matrix_macs = macs * (1 if footprint.weights in FLOATING else 2)
    return Costs(
        weights=(footprint.layer_bytes + footprint.adapter_bytes) / bandwidth + 2e-4,
        row=work.dense / matrix_macs + work.recurrent / macs + 1e-6,
        head=footprint.head_bytes / bandwidth,
        output=tail.dense / matrix_macs + 1e-5,
        pair=work.pair / macs,
        context=layout.block_bytes / BLOCK / bandwidth + tail.pair / macs,
        sequence=5e-5,
        experts=footprint.expert_bytes / bandwidth,
        routed=(work.routed + tail.routed) / matrix_macs,
        state=2 * layout.state_bytes / bandwidth,
    )


def warm_up(backend: Backend, cost: CostModel, size: Size, vocabulary: int) -> None:
    """On an engine with no requests yet. The tokens differ, or all would take the same experts."""
    tokens = random.Random(0)
    for lengths in _WARM_UP:
        runs = [(tokens.choices(range(vocabulary), k=rows), 0) for rows in lengths]
        outcome = backend.execute(batch := trial_batch(cost.empty, runs, size.layout, size.blocks))
        cost.observe(
            batch.shape._replace(touched=outcome.touched or batch.shape.touched), outcome.seconds
        )
    cost.errors.clear()  # they were the guess's
