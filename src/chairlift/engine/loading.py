"""From a model and options to a runner for an engine: sized, packed and calibrated."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from chairlift import machine
from chairlift.backends.base import Footprint, ModelBackend
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.prefixes import PrefixBackend
from chairlift.backends.reference.backend import ReferenceBackend
from chairlift.backends.swap import HostBackend
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.calibration import guess_costs, warm_up
from chairlift.engine.describing import describe
from chairlift.engine.fitted import fitted_weights
from chairlift.engine.guides import GuideMaker
from chairlift.engine.kept import Kept
from chairlift.engine.profile import Profile
from chairlift.engine.record import Recorder
from chairlift.engine.reports import profile_of, summary_of
from chairlift.engine.runner import ModelRunner
from chairlift.engine.sizing import Size, choose_size, longest_context, spare_memory
from chairlift.engine.stepper import Stepper, clock
from chairlift.engine.stores import model_store, prefix_store
from chairlift.errors import ModelError, OptionError, RequestError
from chairlift.files.store import Store
from chairlift.graph.graph import Graph
from chairlift.graph.work import structure_of
from chairlift.inputs.processor import InputProcessor
from chairlift.models.model import Model, load_model
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.pacing import streaming_gap
from chairlift.scheduling.scheduler import Scheduler
from chairlift.speculation.drafter import Drafter

log = logging.getLogger("chairlift")

_BACKENDS: dict[str, type[NativeBackend | ReferenceBackend]] = {
    "native": NativeBackend,
    "reference": ReferenceBackend,
}
_LEARNED = 32  # steps after which costs are worth keeping


class MemoryPlan(NamedTuple):
    footprint: Footprint
    size: Size
    spare: int  # what the weights left for KV
    extra: int  # what it takes beyond its own weights: KV, adapters and a draft


@dataclass(frozen=True)
class LoadedModel:
    """An engine takes the `runner`. The rest is for those who send it requests."""

    model: Model
    options: EngineOptions
    memory: MemoryPlan
    backend: ModelBackend  # on whose device another model can be loaded
    inputs: InputProcessor
    runner: ModelRunner

    @property
    def summary(self) -> str:
        return summary_of(self.model, self.options, self.memory.footprint, self.memory.size)

    @property
    def profile(self) -> Profile:
        """With the costs that have been learnt so far."""
        memory = self.memory
        return profile_of(self.model, memory.footprint, memory.spare, self.runner.scheduler)


@dataclass
class _Resources:
    footprint: Footprint
    kv_cache_tokens: int
    backends: list[ModelBackend]  # with any draft's
    kept: list[Kept]  # likewise
    cleanup: ExitStack  # finishes what is being kept on disk

    def check(self) -> None:
        for kept in self.kept:
            kept.check_weights()

    def interrupt(self) -> None:
        for backend in self.backends:
            backend.interrupt()

    def close(self) -> None:
        for backend in self.backends:
            backend.close()
        self.cleanup.close()


def open_model(
    name: str | os.PathLike[str], options: EngineOptions, chat_template: str | None = None
) -> Model:
    """A model that will not fit in memory is refused before its weights are downloaded."""
    check = partial(spare_for, options=options, memory=machine.available_memory())
    return load_model(name, chat_template, check, options.revision)


def load(
    model: Model,
    options: EngineOptions,
    *,
    name: str | None = None,
    serving: bool = False,
    memory: int | None = None,
    device: Any = None,
) -> LoadedModel:
    """Beside other models, it is given its share of the `memory`, and their `device`."""
    model, suited = _with_adapters(model, options), _suited(options, model)
    kind, store = _BACKENDS[options.backend], model_store(options.cache_dir)
    kept = [Kept(store, model, kind.footprint(model.graph, suited))]
    plan, draft = _plan_memory(kept[0], store, suited, memory or machine.available_memory())
    prefix_files = _prefix_files(suited)

    with ExitStack() as cleanup:
        size, graph = plan.size, model.graph
        identity = kept[0].identity.prefixes(size.max_model_len) if prefix_files else b""
        calibrate = bool(serving or suited.max_gap_ms or draft) and not graph.pool
        backend, cost = _start(suited, cleanup, device, kept[0], size, calibrate)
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
            kept.append(draft)

        stored = prefixes.stored if prefixes else ()
        if serving and suited.max_gap_ms is None and suited.policy == "continuous":
            suited = replace(suited, max_gap_ms=1000 * streaming_gap(cost))
        cache, whole = size.cache(suited), graph.needs_whole_texts
        scheduler = Scheduler(suited, cache, cost, size.scratch_blocks, stored, whole)
        stepper = Stepper(scheduler, prefixes or backend, clock, drafter)
        cleanup.callback(stepper.masker.close)
        _keep_records(model, plan, stepper, cleanup)

        described = describe(model, size.max_model_len, name, options.control_tokens_in_messages)
        guides = GuideMaker(described)
        if model.task == "generate" and (suited.max_gap_ms or memory):
            with suppress(RequestError):  # a request with a constraint will be told why
                guides.compiler.prepare()  # later, it would stall the streams
        held = _Resources(plan.footprint, size.blocks * BLOCK, backends, kept, cleanup.pop_all())

    inputs = InputProcessor(described, guides.compile)
    runner = ModelRunner(described, stepper, guides, held)
    loaded = LoadedModel(model, options, plan, backend, inputs, runner)
    log.info("%s", loaded.summary)
    return loaded


def _with_adapters(model: Model, options: EngineOptions) -> Model:
    if options.lora and model.task != "generate":
        raise OptionError(f"lora does not work with {model.name}, which does not generate")
    return model.with_adapters(options.lora) if options.lora else model


def _plan_memory(
    kept: Kept, store: Store | None, options: EngineOptions, memory: int
) -> tuple[MemoryPlan, Kept | None]:
    """With the draft model, if there is one."""
    graph, footprint, draft = kept.model.graph, kept.footprint, None
    spare = spare_for(graph, options, memory, fitting=not kept.has_weights)
    if small := _draft_for(kept.model, options):
        auto = replace(options, weights="auto")  # no answer depends on a draft's precision
        draft = Kept(store, small, _BACKENDS[options.backend].footprint(small.graph, auto))
        spare = _spare_beside(small, draft.footprint, footprint, spare)
    longest = longest_context(graph, options)
    size = choose_size(options, longest, footprint.layout, spare, graph.needs_whole_texts)
    extra = footprint.adapter_bytes + footprint.layout.capacity(size.blocks)
    if draft:
        extra += draft.footprint.weight_bytes + draft.footprint.layout.capacity(size.blocks)
    return MemoryPlan(footprint, size, spare, extra), draft


def _start_draft(
    options: EngineOptions, cleanup: ExitStack, device: Any, draft: Kept, size: Size, target: Graph
) -> tuple[ModelBackend, Drafter]:
    context = min(size.max_model_len, draft.model.graph.context)
    size = size._replace(max_model_len=context, layout=draft.footprint.layout)
    backend, cost = _start(options, cleanup, device, draft, size, calibrate=True)
    vocabulary = min(target.vocabulary, draft.model.graph.vocabulary)
    return backend, Drafter(backend, size.cache(options), cost, context, vocabulary)


def _keep_records(model: Model, plan: MemoryPlan, stepper: Stepper, cleanup: ExitStack) -> None:
    scheduler = stepper.scheduler
    if record := scheduler.options.record:
        cleanup.callback(Recorder(record, stepper, model.name).close)
    if path := scheduler.options.save_profile:

        def save() -> None:
            profile_of(model, plan.footprint, plan.spare, scheduler).save(path)

        save()  # now too, so that a bad path shows at once
        cleanup.callback(save)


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
