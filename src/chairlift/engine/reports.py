"""What a loaded model says of itself."""

from chairlift import machine
from chairlift.backends.base import Footprint
from chairlift.backends.native.precision import INTEGERS, exact_precision
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.profile import Profile
from chairlift.engine.sizing import Size
from chairlift.graph.work import usual_dtype
from chairlift.models.model import Model
from chairlift.scheduling.scheduler import Scheduler


def profile_of(
    model: Model, footprint: Footprint, spare_memory: int, scheduler: Scheduler
) -> Profile:
    cost = scheduler.cost
    return Profile(
        model=model.name,
        weights=footprint.weights,
        kv_cache_dtype=scheduler.options.kv_cache_dtype,
        isa=footprint.isa,
        threads=footprint.threads,
        processor=machine.processor(),
        context=model.graph.context,
        block_bytes=footprint.layout.block_bytes,
        groups=footprint.layout.groups,
        spare_memory=spare_memory,
        costs=cost.costs,
        move=cost.move,
        structure=cost.empty.structure,
    )


def summary_of(model: Model, options: EngineOptions, footprint: Footprint, size: Size) -> str:
    original = ""
    if options.weights == "auto" and footprint.weights in INTEGERS:
        original = f" (--weights {exact_precision(usual_dtype(model.graph))} for the original)"
    kv = "" if options.kv_cache_dtype == "auto" else f" at {options.kv_cache_dtype}"
    draft = f", drafted by {options.draft_model}" if options.draft_model else ""
    threads = "1 thread" if footprint.threads == 1 else f"{footprint.threads} threads"
    return (
        f"{model.name}: {footprint.weights} weights{original}, {footprint.isa}, {threads}, "
        f"{options.slots} slots, a KV pool of {size.blocks * BLOCK:,} tokens{kv}, "
        f"context {size.max_model_len:,}{draft}"
    )
