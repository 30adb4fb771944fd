"""From a model and options to a stepper that is ready to run: sized, packed and calibrated."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from chairlift import machine
from chairlift.backends.base import Footprint, ModelBackend
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.prefixes import PrefixBackend
from chairlift.backends.reference.backend import ReferenceBackend
from chairlift.backends.swap import HostBackend
from chairlift.config import EngineOptions
from chairlift.engine.calibration import guess_costs, warm_up
from chairlift.engine.fitted import fitted_weights
from chairlift.engine.kept import Kept
from chairlift.engine.sizing import Size, choose_size, longest_context, spare_memory
from chairlift.engine.stats import StepMeter
from chairlift.engine.stepper import Stepper, clock
from chairlift.engine.stores import model_store, prefix_store
from chairlift.errors import ModelError, OptionError
from chairlift.files.store import Store
from chairlift.graph.graph import Graph
from chairlift.graph.work import structure_of
from chairlift.models.model import Model, load_model
from chairlift.scheduling.cost import CostModel, Costs
from chairlift.scheduling.pacing import streaming_gap
from chairlift.scheduling.scheduler import Scheduler
from chairlift.speculation.drafter import Drafter

_BACKENDS: dict[str, type[NativeBackend | ReferenceBackend]] = {
    "native": NativeBackend,
    "reference": ReferenceBackend,
}
_LEARNED = 32  # steps after which costs are worth keeping


@dataclass(frozen=True)
class Loaded:
    model: Model
    footprint: Footprint
    spare_memory: int  # what the weights left for KV
    extra_bytes: int  # beyond its own weights: KV, adapters and a draft
    size: Size
    first_guess: Costs
    backend: ModelBackend
    stepper: Stepper
    meter: StepMeter
    backends: Sequence[ModelBackend]  # with any draft's
    kept: Sequence[Kept]  # likewise
    flush: Callable[[], None]  # after the last step: finishes what is being kept on disk


def open_model(
    name: str | os.PathLike[str], options: EngineOptions, chat_template: str | None = None
) -> Model:
    """A model that will not fit in memory is refused before its weights are downloaded."""
    check = partial(spare_for, options=options, memory=machine.available_memory())
    return load_model(name, chat_template, check, options.revision)


class Host(NamedTuple):
    """What a model gets of a process that it shares with others."""

    memory: int
    neighbour: ModelBackend | None  # whose threads it runs on


def load(model: Model, options: EngineOptions, serving: bool, host: Host | None = None) -> Loaded:
    kind, graph, options = _BACKENDS[options.backend], model.graph, _suited(options, model)
    memory, neighbour = host or Host(machine.available_memory(), None)
    footprint, store = kind.footprint(graph, options), model_store(options.cache_dir)
    kept = Kept(store, model, footprint)
    spare = spare_for(graph, options, memory, fitting=not kept.has_weights)
    if draft := _draft_for(model, options):
        # No answer depends on a draft's precision.
        small = kind.footprint(draft.graph, replace(options, weights="auto"))
        spare = _spare_beside(draft, small, footprint, spare)
    longest = longest_context(graph, options)
    size = choose_size(options, longest, footprint.layout, spare, graph.needs_whole_texts)
    extra = footprint.adapter_bytes + footprint.layout.capacity(size.blocks)
    prefix_files = _prefix_files(options)

    with ExitStack() as cleanup:
        start = partial(_start, options, cleanup)
        identity = kept.identity.prefixes(size.max_model_len) if prefix_files else b""
        calibrate = bool(serving or options.max_gap_ms or draft) and not graph.pool
        backend, cost = start(neighbour and neighbour.device, kept, size, calibrate)
        backends, all_kept, prefixes = [backend], [kept], None
        if prefix_files:
            prefixes = PrefixBackend(backend, prefix_files, identity)
            cleanup.callback(prefixes.close)
        stored = prefixes.stored if prefixes else ()
        if serving and options.max_gap_ms is None and options.policy == "continuous":
            options = replace(options, max_gap_ms=1000 * streaming_gap(cost))
        scheduler = Scheduler(
            options, size.cache(options), cost, size.scratch_blocks, stored, graph.needs_whole_texts
        )
        stepper = Stepper(scheduler, prefixes or backend, clock)
        if draft:
            context = min(size.max_model_len, draft.graph.context)
            own_size = size._replace(max_model_len=context, layout=small.layout)
            all_kept.append(Kept(store, draft, small))
            sibling, own_cost = start(backend.device, all_kept[-1], own_size, True)
            backends.append(sibling)
            extra += small.weight_bytes + small.layout.capacity(size.blocks)
            vocabulary = min(graph.vocabulary, draft.graph.vocabulary)
            stepper.speculator.drafter = Drafter(
                sibling, own_size.cache(options), own_cost, context, vocabulary
            )
        stepper.observers.append(meter := StepMeter(scheduler))
        guess, flush = guess_costs(graph, footprint), cleanup.pop_all().close
    return Loaded(
        model,
        footprint,
        spare,
        extra,
        size,
        guess,
        backend,
        stepper,
        meter,
        backends,
        all_kept,
        flush,
    )


def _start(
    options: EngineOptions,
    cleanup: ExitStack,
    device: Any,
    kept: Kept,
    size: Size,
    calibrate: bool,
) -> tuple[HostBackend, CostModel]:
    """A backend and its costs, from what an earlier start has kept."""
    cleanup.callback(kept.close)
    graph, footprint = kept.model.graph, kept.footprint
    kind: Callable[..., Any] = _BACKENDS[options.backend]
    make = partial(kind, graph, footprint, size.blocks, size.max_model_len, device=device)
    stored = kept.weights() if options.backend == "native" else None
    packed = stored
    try:
        with _explaining_memory():
            packed = stored or fitted_weights(kept.model, footprint)
            backend = make() if packed is None else make(packed=packed)
        if options.backend == "native":
            packed = backend.packed
        if (cost := kept.costs(structure := structure_of(graph))) is None:
            cost = CostModel(guess_costs(graph, footprint), structure)
            if calibrate:
                warm_up(backend, cost, size, graph.vocabulary)
                kept.keep_costs(cost)
    finally:  # only now, or the warm-up would measure the writing. A failure loses no long fit
        if packed and not stored:
            kept.keep_weights(packed)
    cleanup.callback(lambda: kept.keep_costs(cost) if len(cost.errors) >= _LEARNED else None)
    return backend, cost


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ModelError(
            "the system refused the memory for the model and its KV pool: "
            "lower kv_cache_tokens or max_model_len, or raise ulimit -v"
        ) from None


def _prefix_files(options: EngineOptions) -> Store | None:
    if not options.prefix_cache_dir:
        return None
    try:
        (store := prefix_store(options.prefix_cache_dir)).create()
    except OSError as error:
        cause = error.strerror or error
        raise OptionError(f"prefix_cache_dir: {store.folder} cannot be used: {cause}") from None
    return store


def spare_for(graph: Graph, options: EngineOptions, memory: int, fitting: bool = False) -> int:
    measure = partial(_BACKENDS[options.backend].footprint, graph)
    return spare_memory(measure, options, memory, fitting)


def _suited(options: EngineOptions, model: Model) -> EngineOptions:
    """A model that gives vectors has no streams, and its state may not outlast a step."""
    if model.task == "generate":
        return options
    unusable = ["draft_model", "save_profile"]
    if model.graph.needs_whole_texts:
        unusable.append("prefix_cache_dir")
    if given := next((name for name in unusable if getattr(options, name)), None):
        raise OptionError(f"{given} does not work with {model.name}, a model to {model.task} with")
    caching = options.prefix_cache and not model.graph.needs_whole_texts
    return replace(options, prefix_cache=caching, max_gap_ms=0)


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
    own = footprint.layout.block_bytes
    return shared * own // (own + small.layout.block_bytes)
