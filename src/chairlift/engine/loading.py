"""From a model and options to a stepper that is ready to run: sized, packed and calibrated."""

from dataclasses import dataclass

from chairlift import machine
from chairlift.backends.base import Footprint, ModelBackend
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.reference.backend import ReferenceBackend
from chairlift.config import EngineOptions
from chairlift.engine.calibration import guess_costs, warm_up
from chairlift.engine.sizing import Size, choose_size, spare_memory
from chairlift.engine.stats import StepMeter
from chairlift.engine.stepper import Stepper, clock
from chairlift.errors import ModelError
from chairlift.graph.work import structure_of
from chairlift.models.model import Model
from chairlift.scheduling.cost import CostModel, Costs
from chairlift.scheduling.pacing import streaming_gap
from chairlift.scheduling.scheduler import Scheduler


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


def load(model: Model, options: EngineOptions, serving: bool) -> Loaded:
    kind, graph = NativeBackend if options.backend == "native" else ReferenceBackend, model.graph
    footprint = kind.footprint(graph, options)
    spare = spare_memory(footprint, machine.available_memory())
    size = choose_size(options, graph.context, footprint.block_bytes, spare)
    try:
        backend = kind(graph, footprint, size.blocks, size.max_model_len)
    except MemoryError:
        raise ModelError("the system refused the memory for the model and its KV pool") from None

    cost = CostModel(guess := guess_costs(graph, footprint), structure_of(graph))
    cache = size.cache(options)
    scheduler = Scheduler(options, cache, cost, size.scratch_blocks)
    if serving or options.max_gap_ms:
        warm_up(backend, cost, size.blocks, graph.vocabulary)
    if serving and options.max_gap_ms is None and options.policy == "continuous":
        scheduler.pacer.max_gap = streaming_gap(cost)
    stepper = Stepper(scheduler, backend, clock)
    stepper.observers.append(meter := StepMeter(scheduler))
    return Loaded(model, footprint, spare, size, guess, backend, stepper, meter)
