"""How much memory a model gets for its weights, its KV and any draft model, before it loads."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from chairlift.backends.base import Footprint
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.reference.backend import ReferenceBackend
from chairlift.config import EngineOptions
from chairlift.errors import ModelError
from chairlift.files.store import DiskStore
from chairlift.graph.graph import Graph
from chairlift.loading.sizing import (
    WORKING_MEMORY,
    Size,
    choose_size,
    longest_context,
    spare_memory,
)
from chairlift.loading.towers import TowerPlan, plan_tower
from chairlift.loading.weight_cache import WeightCache
from chairlift.models.model import Model, load_model

BACKENDS: dict[str, type[NativeBackend | ReferenceBackend]] = {
    "native": NativeBackend,
    "reference": ReferenceBackend,
}


class MemoryUse(NamedTuple):
    footprint: Footprint
    size: Size
    spare: int  # what the weights left for KV
    extra: int  # what it takes beyond its own weights: KV, adapters, a draft and a tower
    tower: TowerPlan | None = None  # if the model has one, and there is room for it

    @property
    def bytes(self) -> int:
        """With a full KV pool."""
        return self.footprint.weight_bytes + WORKING_MEMORY + self.extra


def plan_memory(
    cache: WeightCache,
    store: DiskStore | None,
    options: EngineOptions,
    memory: int,
    most_kv_tokens: int | None,
) -> tuple[MemoryUse, WeightCache | None]:
    """Also opens the draft model, if there is one, and returns the cache of its weights."""
    graph, footprint, draft = cache.model.graph, cache.footprint, None
    spare = spare_for(graph, options, memory, fitting=not cache.has_weights)
    if small := _draft_for(cache.model, options):
        auto = replace(options, weights="auto")  # no answer depends on a draft's precision
        draft = WeightCache(store, small, BACKENDS[options.backend].footprint(small.graph, auto))
        spare = _spare_beside(small, draft.footprint, footprint, spare)
    longest = longest_context(graph, options)
    tower = plan_tower(cache.model, footprint, options, store)
    whole_texts, whole_rows = graph.needs_whole_texts, tower.whole_rows if tower else 0
    size = choose_size(
        options, longest, footprint.layout, spare, whole_texts, most_kv_tokens, whole_rows
    )
    extra = footprint.adapter_bytes + footprint.layout.capacity(size.blocks)
    if draft:
        extra += draft.footprint.weight_bytes + draft.footprint.layout.capacity(size.blocks)
    if tower and tower.bytes <= spare - footprint.layout.capacity(size.blocks):
        return MemoryUse(footprint, size, spare, extra + tower.bytes, tower), draft
    return MemoryUse(footprint, size, spare, extra), draft


def spare_for(graph: Graph, options: EngineOptions, memory: int, fitting: bool = False) -> int:
    measure = partial(BACKENDS[options.backend].footprint, graph)
    return spare_memory(measure, options, memory, fitting)


def _draft_for(model: Model, options: EngineOptions) -> Model | None:
    if options.draft_model is None:
        return None
    try:
        draft = load_model(options.draft_model)
    except ModelError as error:
        raise ModelError(f"draft_model: {error}") from None
    if draft.task != "generate":
        raise ModelError(f"the draft model {draft.name} does not generate")
    if difference := model.tokenizer.differs_from(draft.tokenizer):
        raise ModelError(
            f"the draft model {draft.name} has another vocabulary than {model.name}: {difference}"
        )
    return draft


def _spare_beside(draft: Model, small: Footprint, footprint: Footprint, spare: int) -> int:
    """What is left for the model's KV, when the draft has its weights and as many blocks."""
    if small.weight_bytes + small.layout.capacity(2) > spare:
        raise ModelError(f"the draft_model {draft.name} does not fit in memory beside the model")
    shared = spare - small.weight_bytes - small.layout.capacity(0)
    block = footprint.layout.block_bytes
    return shared * block // (block + small.layout.block_bytes)
