"""A model that has been loaded: what it holds, and what it says of itself."""

from contextlib import ExitStack
from dataclasses import dataclass

from chairlift import machine
from chairlift.backends.base import Footprint, ModelBackend
from chairlift.backends.native.precision import INTEGERS, exact_precision
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.runner import ModelRunner
from chairlift.graph.work import usual_dtype
from chairlift.inputs.processor import InputProcessor
from chairlift.loading.memory import MemoryUse
from chairlift.loading.profile import Profile
from chairlift.loading.weight_cache import WeightCache
from chairlift.models.model import Model
from chairlift.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class LoadedModel:
    """An engine takes the `runner`. The rest is for those who send it requests."""

    model: Model
    options: EngineOptions
    memory: MemoryUse
    backend: ModelBackend  # on whose device another model can be loaded
    inputs: InputProcessor
    runner: ModelRunner

    @property
    def profile(self) -> Profile:
        """With the costs that have been learnt so far."""
        return profile_of(self.model, self.memory, self.runner.scheduler)

    @property
    def summary(self) -> str:
        model, options = self.model, self.options
        footprint, size = self.memory.footprint, self.memory.size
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


@dataclass
class HeldResources:
    footprint: Footprint
    kv_cache_tokens: int
    backends: list[ModelBackend]  # the model's, and any draft model's
    weight_caches: list[WeightCache]  # theirs, and any tower's
    cleanup: ExitStack  # finishes what is being kept on disk

    def check(self) -> None:
        for cache in self.weight_caches:
            cache.check_weights()

    def interrupt(self) -> None:
        for backend in self.backends:
            backend.interrupt()

    def close(self) -> None:
        for backend in self.backends:
            backend.close()
        self.cleanup.close()


def profile_of(model: Model, memory: MemoryUse, scheduler: Scheduler) -> Profile:
    footprint, cost = memory.footprint, scheduler.cost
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
        spare_memory=memory.spare,
        costs=cost.costs,
        move=cost.move,
        structure=cost.empty.structure,
    )
