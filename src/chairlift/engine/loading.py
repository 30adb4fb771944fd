"""From a model and options to a stepper that is ready to run: sized, packed and calibrated."""

import os
from dataclasses import dataclass, replace
from functools import partial

from chairlift import machine
from chairlift.backends.base import Footprint, ModelBackend
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.reference.backend import ReferenceBackend
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.config import EngineOptions
from chairlift.engine.calibration import guess_costs, warm_up
from chairlift.engine.drafter import Drafter
from chairlift.engine.sizing import Size, choose_size, spare_memory
from chairlift.engine.stats import StepMeter
from chairlift.engine.stepper import Stepper, clock
from chairlift.errors import ModelError
from chairlift.graph.graph import Graph
from chairlift.graph.work import structure_of
from chairlift.models.model import Model, load_model
from chairlift.scheduling.cost import CostModel, Costs
from chairlift.scheduling.pacing import streaming_gap
from chairlift.scheduling.scheduler import Scheduler

_BACKENDS: dict[str, type[NativeBackend | ReferenceBackend]] = {
    "native": NativeBackend,
    "reference": ReferenceBackend,
}


@dataclass(frozen=True)
class Loaded:
    model: Model
    footprint: Footprint
    spare_memory: int  # what the weights left for KV
    size: Size
    first_guess: Costs
    backend: ModelBackend
    stepper: Stepper
    meter: StepMeter
    backends: tuple[ModelBackend, ...]  # with any draft's


def open_model(
    name: str | os.PathLike[str], options: EngineOptions, chat_template: str | None = None
) -> Model:
    """A model that will not fit in memory is refused before its weights are downloaded."""
    return load_model(name, chat_template, lambda g: _spare_memory(g, options), options.revision)


def load(model: Model, options: EngineOptions, serving: bool) -> Loaded:
    kind, graph = _BACKENDS[options.backend], model.graph
    footprint, spare = kind.footprint(graph, options), _spare_memory(graph, options)
    if draft := _draft_for(model, options):
        # No answer depends on a draft's precision, and int8 guesses best for its time.
        own = replace(options, weights="auto")
        if options.backend == "native" and kind.footprint(draft, own).weights not in BLOCK_TYPES:
            own = replace(options, weights="int8")
        small = kind.footprint(draft, own)
        spare = spare_memory(partial(kind.footprint, draft), own, spare)
        spare = (spare - small.layout.capacity(0)) * footprint.layout.block_bytes
        spare //= footprint.layout.block_bytes + small.layout.block_bytes
    size = choose_size(options, graph.context, footprint.layout, spare)
    try:
        backends = [backend := kind(graph, footprint, size.blocks, size.max_model_len)]
        if draft:
            context = min(size.max_model_len, draft.context)
            backends.append(backend.sibling(draft, small, size.blocks, context))
    except MemoryError:
        raise ModelError("the system refused the memory for the model and its KV pool") from None

    cost = CostModel(guess := guess_costs(graph, footprint), structure_of(graph))
    scheduler = Scheduler(options, size.cache(options), cost, size.scratch_blocks)
    if serving or options.max_gap_ms or draft:
        warm_up(backend, cost, size, graph.vocabulary)
    if serving and options.max_gap_ms is None and options.policy == "continuous":
        scheduler.pacer.max_gap = streaming_gap(cost)
    stepper = Stepper(scheduler, backend, clock)
    if draft:
        own_cost = CostModel(guess_costs(draft, small), structure_of(draft))
        own_size = size._replace(layout=small.layout)
        warm_up(backends[-1], own_cost, own_size, draft.vocabulary)
        vocabulary = min(graph.vocabulary, draft.vocabulary)
        stepper.drafter = Drafter(
            backends[-1], own_size.cache(options), own_cost, context, vocabulary
        )
    stepper.observers.append(meter := StepMeter(scheduler))
    return Loaded(model, footprint, spare, size, guess, backend, stepper, meter, tuple(backends))


def _spare_memory(graph: Graph, options: EngineOptions) -> int:
    measure = partial(_BACKENDS[options.backend].footprint, graph)
    return spare_memory(measure, options, machine.available_memory())


def _draft_for(model: Model, options: EngineOptions) -> Graph | None:
    if options.draft_model is None:
        return None
    try:
        draft = load_model(options.draft_model)
    except ModelError as error:
        raise ModelError(f"draft_model: {error}") from None
    if difference := model.tokenizer.differs_from(draft.tokenizer):
        raise ModelError(
            f"the draft model {draft.name} has another vocabulary than {model.name}: {difference}"
        )
    return draft.graph
