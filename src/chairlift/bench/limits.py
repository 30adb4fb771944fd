"""What this machine can do at most, and the share of it that a model reaches."""

from contextlib import closing

import chairlift._native as native
from chairlift.bench.drivers import Local
from chairlift.bench.experiment import Case, Row, run_on
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.config import EngineOptions
from chairlift.graph.work import count_work, structure_of
from chairlift.loading.loader import load
from chairlift.models.model import Model
from chairlift.simulate.workload import Arrival, Workload

PREFILL = 512


def shares(model: Model, options: Row, seed: int) -> Row:
    """The limits are probed right beside the runs, because a shared machine's limits move."""
    resolved = EngineOptions.resolve(
        {**options, "backend": "native", "speculate": "off", "max_gap_ms": 0}
    )
    with closing(Local(load(model, resolved, serving=True))) as local:
        footprint = local.loaded.memory.footprint
        device = native.Device(footprint.isa, footprint.threads)

        def run(request: Arrival) -> Row:
            return run_on(local, Case({}, Workload("", [request], seed)))

        bandwidth = native.read_rate(device)
        step = run(Arrival(0.0, 8, 48))["gap_p50_ms"] / 1000
        peak = native.multiply_rate(
            device, native.Format["int8" if footprint.weights in BLOCK_TYPES else footprint.weights]
        )
        prefill = run(Arrival(0.0, PREFILL, 1))["first_token_max_ms"] / 1000
    work, share = count_work(model.graph.body), structure_of(model.graph).routed_share
    read = (footprint.layer_bytes + share * footprint.expert_bytes + footprint.head_bytes) / step
    multiplied = PREFILL * (work.dense + work.routed) / prefill
    return {
        "bandwidth_gb_per_s": bandwidth / 1e9,
        "decode_tokens_per_s": 1 / step,
        "bandwidth_share": read / bandwidth,
        "peak_gmacs": peak / 1e9,
        "prefill_tokens_per_s": PREFILL / prefill,
        "peak_share": multiplied / peak,
    }
