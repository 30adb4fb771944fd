"""From a model and options to a runner for an engine: sized, packed and calibrated."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from chairlift import machine
from chairlift.backends.base import Backend, ModelBackend
from chairlift.backends.prefixes import PrefixBackend
from chairlift.backends.seeing import SeeingBackend
from chairlift.backends.swap import HostBackend
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.guides import GuideMaker
from chairlift.engine.record import Recorder
from chairlift.engine.runner import ModelRunner
from chairlift.engine.stepper import Stepper, clock, time_steps
from chairlift.errors import ModelError, OptionError
from chairlift.files.store import DiskStore
from chairlift.graph.graph import Graph
from chairlift.graph.work import count_work, structure_of
from chairlift.inputs.processor import InputProcessor
from chairlift.loading.calibration import guess_costs, warm_up
from chairlift.loading.describing import describe
from chairlift.loading.fitted import fitted_weights
from chairlift.loading.loaded import HeldResources, LoadedModel, profile_of
from chairlift.loading.memory import BACKENDS, MemoryUse, plan_memory, spare_for
from chairlift.loading.sizing import Size
from chairlift.loading.stores import model_store, prefix_store
from chairlift.loading.towers import start_encoder
from chairlift.loading.weight_cache import WeightCache
from chairlift.models.model import MakeTokenizer, Model, load_model
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.custom_policy import make_policy
from chairlift.scheduling.pacing import streaming_gap
from chairlift.scheduling.pictures import BLIND
from chairlift.scheduling.scheduler import Scheduler
from chairlift.speculation.drafter import Drafter
from chairlift.text.tokenizer import Tokenizer

log = logging.getLogger("chairlift")

_LEARNED = 32  # steps after which costs are worth keeping


def open_model(
    name: str | os.PathLike[str],
    options: EngineOptions,
    chat_template: str | None = None,
    make_tokenizer: MakeTokenizer = Tokenizer,
) -> Model:
    """A model that will not fit in memory is refused before its weights are downloaded."""
    make_policy(options.policy)  # a policy that cannot be imported is refused as early
    check = partial(spare_for, options=options, memory=machine.available_memory())
    return load_model(name, chat_template, check, options.revision, make_tokenizer)


class LoadPlan(NamedTuple):
    """A model that is sized, and has none of its weights or KV in memory yet."""

    options: EngineOptions  # as they were given
    suited: EngineOptions  # as they apply to this model
    memory: MemoryUse
    weights: WeightCache
    draft: WeightCache | None
    guides: GuideMaker
    inputs: InputProcessor


def load(model: Model, options: EngineOptions, *, serving: bool = False) -> LoadedModel:
    """Loads a model that has its process to itself."""
    return carry_out(plan_load(model, options), serving)


def plan_load(
    model: Model,
    options: EngineOptions,
    name: str | None = None,
    memory: int | None = None,
    most_kv_tokens: int | None = None,
    fetches: bool = False,
) -> LoadPlan:
    """Sizes the model within `memory` bytes, or else within all that is available.

    `most_kv_tokens` limits the KV pool, unless the options ask for more.
    """
    model, suited = _with_adapters(model, options), _suited(options, model)
    kind, store = BACKENDS[options.backend], model_store(options.cache_dir)
    weights = WeightCache(store, model, kind.footprint(model.graph, suited))
    memory = memory or machine.available_memory()
    use, draft = plan_memory(weights, store, suited, memory, most_kv_tokens)
    if model.vision and not use.tower:
        model = model.blinded("the vision tower does not fit in memory: lower kv_cache_tokens")
    described = describe(
        model,
        use.size.max_model_len,
        name,
        options.control_tokens_in_messages,
        options.max_image_tokens,
        fetches,
    )
    guides = GuideMaker(described)
    inputs = InputProcessor(described, guides.compile)
    return LoadPlan(options, suited, use, weights, draft, guides, inputs)


def carry_out(plan: LoadPlan, serving: bool = False, device: Any = None) -> LoadedModel:
    """Takes the planned memory. Give the `device` of a loaded model to share its threads."""
    options, suited, use, weights, draft, guides, inputs = plan
    model, tower = weights.model, use.tower
    prefix_files = _prefix_files(suited)

    with ExitStack() as cleanup:
        size, graph = use.size, model.graph
        identity = weights.keys.prefixes(size.max_model_len) if prefix_files else b""
        if prefix_files and tower:
            identity += tower.weights.keys.weights
        calibrate = bool(serving or suited.max_gap_ms or draft) and not graph.pool
        backend, cost = _start(suited, cleanup, device, weights, size, calibrate)
        backends: list[ModelBackend] = [backend]
        prefixes = drafter = None
        if prefix_files:
            prefixes = PrefixBackend(backend, prefix_files, identity)
            cleanup.callback(prefixes.close)
        if draft:
            draft_backend, drafter = _start_draft(
                suited, cleanup, backend.device, draft, size, graph
            )
            backends.append(draft_backend)

        stored = prefixes.stored if prefixes else ()
        if serving and suited.max_gap_ms is None and suited.takes_gap_target:
            suited = replace(suited, max_gap_ms=1000 * streaming_gap(cost))
        kv, whole = size.cache(suited), graph.needs_whole_texts
        sight = tower.sight if tower else BLIND
        scheduler = Scheduler(suited, kv, cost, size.scratch_blocks, stored, whole, sight)
        stepped: Backend = prefixes or backend
        if tower:
            cost.tower = cost.costs.row / count_work(graph.body).dense  # the kernels are the same
            encoder = start_encoder(model, tower, suited, backend.device, cleanup)
            stepped = SeeingBackend(stepped, encoder)
        stepper = Stepper(scheduler, stepped, clock, drafter)
        cleanup.callback(stepper.masker.close)
        _keep_records(model, use, stepper, cleanup)

        if suited.max_gap_ms and not serving:  # a server waits for a pause in its traffic
            guides.prepare()
        caches = [cache for cache in (weights, draft, tower and tower.weights) if cache]
        held = HeldResources(
            use.footprint, size.blocks * BLOCK, backends, caches, cleanup.pop_all()
        )

    runner = ModelRunner(inputs.model, stepper, guides, held)
    loaded = LoadedModel(model, options, use, backend, inputs, runner)
    log.info("%s", loaded.summary)
    return loaded


def _with_adapters(model: Model, options: EngineOptions) -> Model:
    if options.lora and model.task != "generate":
        raise OptionError(f"lora does not work with {model.name}, which does not generate")
    return model.with_adapters(options.lora) if options.lora else model


def _start_draft(
    options: EngineOptions,
    cleanup: ExitStack,
    device: Any,
    draft: WeightCache,
    size: Size,
    target: Graph,
) -> tuple[ModelBackend, Drafter]:
    context = min(size.max_model_len, draft.model.graph.context)
    size = size._replace(max_model_len=context, layout=draft.footprint.layout)
    backend, cost = _start(options, cleanup, device, draft, size, calibrate=True)
    vocabulary = min(target.vocabulary, draft.model.graph.vocabulary)
    return backend, Drafter(backend, size.cache(options), cost, context, vocabulary)


def _keep_records(model: Model, use: MemoryUse, stepper: Stepper, cleanup: ExitStack) -> None:
    scheduler = stepper.scheduler
    if record := scheduler.options.record:
        cleanup.callback(Recorder(record, stepper, model.name).close)
    if path := scheduler.options.save_profile:
        steps = time_steps(stepper)

        def save() -> None:
            profile_of(model, use, scheduler).fitted_to(steps).save(path)

        save()  # now too, so that a bad path shows at once
        cleanup.callback(save)


def _start(
    options: EngineOptions,
    cleanup: ExitStack,
    device: Any,
    cache: WeightCache,
    size: Size,
    calibrate: bool,
) -> tuple[HostBackend, CostModel]:
    """A backend and its costs. What no earlier start has kept is made now, and kept."""
    cleanup.callback(cache.close)
    graph, footprint = cache.model.graph, cache.footprint
    kind: Callable[..., Any] = BACKENDS[options.backend]
    make = partial(kind, graph, footprint, size.blocks, size.max_model_len, device=device)
    stored = cache.weights() if options.backend == "native" else None
    packed = stored
    try:
        with _explaining_memory():
            packed = stored or fitted_weights(cache.model, footprint)
            backend = make() if packed is None else make(packed=packed)
        if options.backend == "native":
            packed = backend.packed
        if (cost := cache.costs(structure := structure_of(graph))) is None:
            cost = CostModel(guess_costs(graph, footprint), structure)
            if calibrate:
                warm_up(backend, cost, size, graph.vocabulary)
                cache.keep_costs(cost)
    finally:  # only now, or the warm-up would measure the writing. A failure loses no long fit
        if packed and not stored:
            cache.keep_weights(packed)
    cleanup.callback(lambda: cache.keep_costs(cost) if len(cost.errors) >= _LEARNED else None)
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


def _prefix_files(options: EngineOptions) -> DiskStore | None:
    if not options.prefix_cache_dir:
        return None
    try:
        (store := prefix_store(options.prefix_cache_dir)).create()
    except OSError as error:
        cause = error.strerror or error
        raise OptionError(f"prefix_cache_dir: {store.folder} cannot be used: {cause}") from None
    return store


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
