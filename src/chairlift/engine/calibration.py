"""Where a cost model starts: a guess from the model's size, sharpened by a few empty steps."""

from collections.abc import Iterable

from chairlift.backends.base import Backend, Footprint
from chairlift.config import BLOCK
from chairlift.kv.pool import BlockPool
from chairlift.kv.table import BlockTable
from chairlift.models.spec import DecoderSpec
from chairlift.scheduling.cost import CostModel, Costs, Shape
from chairlift.scheduling.plan import Chunk, Plan
from chairlift.scheduling.sequence import Sequence

# Typical of one core. They only have to be right within a factor of a few.
_BYTES_PER_SECOND = 15e9
_FLOAT_MACS = {"avx512": 120e9, "avx2": 40e9, "neon": 25e9, "portable": 5e9, "numpy": 15e9}

Probe = list[tuple[int, int]]  # for each sequence in a step: its start, and its rows
WARM_UP: list[Probe] = [[(0, 1)], [(0, 1)], [(0, 24)], [(0, 1)] * 4, [(0, 1)]]


def guess_costs(spec: DecoderSpec, footprint: Footprint) -> Costs:
    bandwidth = _BYTES_PER_SECOND * min(footprint.threads, 4)
    macs = _FLOAT_MACS[footprint.isa] * footprint.threads
    matrix_macs = macs * (2 if footprint.weights.startswith("int") else 1)
    return Costs(
        weights=footprint.layer_bytes / bandwidth + 2e-4,
        row=spec.layer_weights / matrix_macs + 1e-6,
        head=footprint.head_bytes / bandwidth,
        output=spec.vocabulary * spec.hidden / matrix_macs + 1e-5,
        pair=2 * len(spec.layers) * spec.heads * spec.head_dim / macs,
        context=footprint.block_bytes / BLOCK / bandwidth,
        sequence=5e-5,
    )


def probe(backend: Backend, cost: CostModel, blocks: int, probes: Iterable[Probe]) -> None:
    """Times steps of these shapes on an engine that has no requests yet."""
    for runs in probes:
        pool, chunks, shape = BlockPool(blocks), [], Shape()
        for start, rows in runs:
            sequence = Sequence([0] * (start + rows), limit=start + rows + 1)
            sequence.table = BlockTable(pool, sequence.tokens, caching=False)
            if sequence.table.shortfall(start + rows) <= pool.available:
                sequence.table.grow(start + rows)
                chunks.append(Chunk(sequence, None, start, [0] * rows, [], 1, rows == 1))
                shape = shape.plus(start, rows, 1)
        if chunks:
            cost.observe(shape, backend.execute(Plan(chunks, shape, [], [], [])).seconds)
    cost.errors.clear()  # they were the guess's
