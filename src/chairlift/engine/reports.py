"""What an engine says of itself."""

from chairlift import machine
from chairlift.backends.native.precision import INTEGERS, exact_precision
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.loading import Loaded
from chairlift.engine.profile import Profile
from chairlift.engine.stats import Stats
from chairlift.graph.graph import Graph
from chairlift.graph.work import usual_dtype


def stats_of(loaded: Loaded) -> Stats:
    scheduler, footprint = loaded.stepper.scheduler, loaded.footprint
    counters, slots = scheduler.counters, scheduler.options.slots
    return Stats(
        **vars(counters),
        model=loaded.model.name,
        weights=footprint.weights,
        isa=footprint.isa,
        threads=footprint.threads,
        slots=slots,
        kv_cache_tokens=loaded.size.blocks * BLOCK,
        max_model_len=loaded.size.max_model_len,
        running=len(scheduler.running),
        waiting=len(scheduler.waiting),
        kv_usage=scheduler.kv_usage,
        swapped_bytes=counters.swapped_blocks * footprint.layout.swap_bytes,
        slot_utilization=loaded.meter.slot_utilization,
        longest_decode_gap=loaded.meter.longest_gap,
        cost_model_error=scheduler.cost.error,
    )


def profile_of(loaded: Loaded) -> Profile:
    footprint, cost = loaded.footprint, loaded.stepper.scheduler.cost
    return Profile(
        model=loaded.model.name,
        weights=footprint.weights,
        kv_cache_dtype=loaded.stepper.scheduler.options.kv_cache_dtype,
        isa=footprint.isa,
        threads=footprint.threads,
        processor=machine.processor(),
        context=loaded.model.graph.context,
        block_bytes=footprint.layout.block_bytes,
        groups=footprint.layout.groups,
        spare_memory=loaded.spare_memory,
        costs=cost.costs,
        move=cost.move,
        structure=cost.empty.structure,
    )


def summary_of(s: Stats, options: EngineOptions, graph: Graph) -> str:
    original = ""
    if options.weights == "auto" and s.weights in INTEGERS:
        original = f" (--weights {exact_precision(usual_dtype(graph))} for the original)"
    kv = "" if options.kv_cache_dtype == "auto" else f" at {options.kv_cache_dtype}"
    draft = f", drafted by {options.draft_model}" if options.draft_model else ""
    return (
        f"{s.model}: {s.weights} weights{original}, "
        f"{s.isa}, {s.threads} thread{'s' * (s.threads > 1)}, "
        f"{s.slots} slots, a KV pool of {s.kv_cache_tokens:,} tokens{kv}, "
        f"context {s.max_model_len:,}{draft}"
    )
