"""The life cycle of the server's models. Used from the event loop only.

                 asked for            loaded
        known ─────────────▶ loading ────────▶ ready
          ▲                     │                │  idle for too long, asked to go,
          │  after a while      ▼                │  or its memory is needed
          ├───────────────── failed              ▼
          └───────────────────────────────── draining
                    its last request has ended

A request holds a lease on its model, which is not unloaded meanwhile. One that finds its model
in any other state than ready waits for the next load.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

from chairlift import machine
from chairlift.engine.engine import Engine
from chairlift.engine.stepper import clock
from chairlift.errors import ChairliftError, ModelError
from chairlift.loading.loaded import LoadedModel
from chairlift.loading.loader import LoadPlan, carry_out, open_model, plan_load
from chairlift.loading.sizing import SHORT_CONTEXT
from chairlift.protocol.errors import ApiError
from chairlift.protocol.models import Models
from chairlift.protocol.route import Running
from chairlift.server.catalog import Offer, files_of
from chairlift.server.indexing import Indexer
from chairlift.server.ledger import Ledger, tokenizer_bytes
from chairlift.server.metrics import Metrics
from chairlift.server.preparation import Preparation
from chairlift.server.queue import Queue
from chairlift.server.settings import ModelSpec, Settings

log = logging.getLogger("chairlift")

KV_TOKENS = 32768  # in the pool of a model that is loaded on demand, unless options say otherwise

# For so long after a failed load, requests get its error. Each try may unload other models.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5.0, 600.0


class _Unwanted(Exception):
    """Nobody waits for the load any more."""


class State(Enum):
    KNOWN = auto()
    LOADING = auto()
    READY = auto()
    DRAINING = auto()
    FAILED = auto()


@dataclass(eq=False)
class Served:
    """What the server keeps for one model."""

    name: str
    queue: Queue
    offer: Offer | None = None  # one with none was loaded at the start, and stays
    state: State = State.KNOWN
    loaded: LoadedModel | None = None
    users: set["Lease"] = field(default_factory=set)
    waiters: set["Lease"] = field(default_factory=set)
    last_used: float = 0.0  # or when its load failed
    keep_alive: float = math.inf
    error: ApiError | None = None
    retry_after: float = 0.0  # seconds
    unloading: asyncio.Task[None] | None = None


@dataclass(eq=False)
class Lease:
    served: Served
    granted: asyncio.Future[ApiError | None]


class Registry:
    def __init__(
        self,
        engine: Engine,
        ledger: Ledger,
        preparation: Preparation,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._engine, self._ledger, self._preparation = engine, ledger, preparation
        self._metrics, self._settings = metrics, settings
        self.indexer = Indexer()
        self._served: dict[str, Served] = {}
        self._device: Any = None  # all models share the first one's
        self._one_load = asyncio.Lock()  # so loads take turns in the order of their asking
        self._changed = asyncio.Event()  # a lease has ended, or a model has gone
        self._tasks: set[asyncio.Task[None]] = set()

    def keep(self, loaded: LoadedModel) -> None:
        """One that the engine has already, for as long as the server runs."""
        served = self._entry(loaded.inputs.model.name, loaded.options.slots)
        self._make_ready(served, loaded)

    def offer(self, offers: Iterable[Offer]) -> None:
        for offer in offers:
            self._entry(offer.spec.name, offer.spec.options.slots).offer = offer

    @property
    def loaded(self) -> dict[str, LoadedModel]:
        return {name: served.loaded for name, served in self._served.items() if served.loaded}

    def state_of(self, name: str) -> State:
        return self._served[name].state

    def running(self) -> list[Running]:
        return [
            Running(served.name, self._ledger.held[served.name], self._seconds_left(served))
            for served in self._in(State.READY)
        ]

    def lease(self, name: str) -> Lease:
        """It is granted once the model is ready, or else with an error. Release it either way."""
        served = self._served[name]
        lease = Lease(served, asyncio.get_running_loop().create_future())
        self._retire_if_failed(served)
        if served.state is State.FAILED and clock() > served.last_used + served.retry_after:
            served.state = State.KNOWN
        if served.state is State.FAILED:
            lease.granted.set_result(served.error)
        elif served.state is State.READY:
            served.users.add(lease)
            lease.granted.set_result(None)
        else:
            served.waiters.add(lease)
            self._load_if_wanted(served)
        return lease

    def release(self, lease: Lease) -> None:
        served = lease.served
        served.waiters.discard(lease)
        self._changed.set()
        if lease in served.users:
            served.users.remove(lease)
            served.last_used = clock()
            self._retire_if_due(served)

    def set_keep_alive(self, name: str, seconds: float | None) -> None:
        """Until it is unloaded, or another request says otherwise."""
        served = self._served[name]
        if seconds is not None and served.offer and served.state is State.READY:
            served.keep_alive = seconds
            self._retire_if_due(served)

    def tick(self, quiet: bool) -> None:
        """The server is `quiet` if it has had no request for a moment."""
        for served in self._in(State.READY):
            self._retire_if_due(served)
        for served in self._in(State.READY):
            if quiet and served.loaded:
                self.indexer.start(served.loaded.runner.guides)

    # Loading

    def _load_if_wanted(self, served: Served) -> None:
        if served.state is State.KNOWN and served.waiters:
            served.state = State.LOADING
            self._start(self._load(served))

    async def _load(self, served: Served) -> None:
        async with self._one_load:
            if not served.waiters:  # they have left
                served.state = State.KNOWN
                return
            try:
                self._make_ready(served, await self._loaded(served))
            except _Unwanted:
                self._stop_draining()
                await self._forget(served)
                served.state = State.KNOWN
                self._load_if_wanted(served)
            except Exception as error:
                await self._fail(served, error)

    async def _loaded(self, served: Served) -> LoadedModel:
        """Each part is set aside in the ledger before it is taken."""
        assert served.offer
        for_tokenizer = tokenizer_bytes(served.offer.outline.vocabulary)
        memory = max(self._ledger.capacity - for_tokenizer, 1)
        await self._set_aside(served, min(for_tokenizer, self._ledger.capacity))
        plan = await asyncio.to_thread(self._plan, served.offer.spec, memory)
        packing = 0 if plan.weights.has_weights else plan.memory.footprint.fitting_bytes
        await self._set_aside(served, for_tokenizer + min(plan.memory.bytes + packing, memory))
        announcing = asyncio.create_task(self._tell_workers(Models.with_loaded, plan.inputs))
        try:
            return await asyncio.to_thread(self._carry_out, plan)
        finally:
            await announcing

    def _plan(self, spec: ModelSpec, memory: int) -> LoadPlan:
        if not (local := files_of(spec)):  # or opening it would download it again
            raise ModelError("its files have been removed")
        make_tokenizer = partial(self._preparation.make_tokenizer, spec.name)
        options = replace(spec.options, revision=local.commit)
        model = open_model(spec.model, options, spec.chat_template, make_tokenizer)
        kv_tokens = KV_TOKENS if model.task == "generate" else SHORT_CONTEXT
        return plan_load(model, options, spec.name, memory, kv_tokens, self._settings.fetch_images)

    def _carry_out(self, plan: LoadPlan) -> LoadedModel:
        loaded = carry_out(plan, serving=True, device=self._device)
        self._device = loaded.backend.device
        self._engine.add(loaded.runner)
        return loaded

    async def _set_aside(self, served: Served, size: int) -> None:
        """Makes room first. Idle models go before busy ones, the least recently used first.

        Later loads wait meanwhile, or they could take the room that is being made.
        """
        held = self._ledger.held
        while (lacking := size - held.get(served.name, 0) - self._ledger.free) > 0:
            if not served.waiters:
                raise _Unwanted
            lacking -= sum(held[each.name] for each in self._in(State.DRAINING))
            for victim in sorted(self._in(State.READY), key=lambda s: (bool(s.users), s.last_used)):
                if lacking > 0:
                    lacking -= held[victim.name]
                    self._retire(victim, f"{served.name} needs its memory")
            await self._next_change()
        held[served.name] = size

    def _make_ready(self, served: Served, loaded: LoadedModel) -> None:
        size = loaded.memory.bytes + tokenizer_bytes(loaded.inputs.model.vocabulary)
        self._ledger.held[served.name] = size
        self._metrics.watch(self._engine, served.name).bytes = size
        served.state, served.loaded = State.READY, loaded
        served.retry_after = 0.0
        served.last_used = clock()
        if served.offer:
            seconds = self._settings.unload_after
            served.keep_alive = math.inf if seconds < 0 else seconds
        served.users |= served.waiters
        self._answer_waiters(served, None)

    async def _fail(self, served: Served, error: Exception) -> None:
        cause = error if isinstance(error, ChairliftError) else ApiError.of(error)
        message = f"{served.name} could not be loaded: {cause}"
        log.error("%s", message)
        await self._forget(served)
        served.state, served.last_used = State.FAILED, clock()
        seconds = 2 * served.retry_after or _FIRST_RETRY_SECONDS
        served.retry_after = min(seconds, _LONGEST_RETRY_SECONDS)
        served.error = ApiError(503, message, param="model", code="model_not_loaded")
        self._answer_waiters(served, served.error)

    def _answer_waiters(self, served: Served, error: ApiError | None) -> None:
        while served.waiters:
            with suppress(asyncio.InvalidStateError):  # its request is being ended
                served.waiters.pop().granted.set_result(error)

    # Unloading

    def _retire_if_due(self, served: Served) -> None:
        self._retire_if_failed(served)
        if served.state is State.READY and not served.users and self._seconds_left(served) <= 0:
            self._retire(served, "it is idle")

    def _retire_if_failed(self, served: Served) -> None:
        if served.state is State.READY and served.offer and self._engine.failure(served.name):
            self._retire(served, "it has failed")

    def _retire(self, served: Served, why: str) -> None:
        served.state = State.DRAINING
        served.unloading = self._start(self._unload(served, why))

    def _stop_draining(self) -> None:
        """The models that still have requests are ready again."""
        for served in self._in(State.DRAINING):
            if served.unloading and served.users and not self._engine.failure(served.name):
                served.unloading.cancel()
                served.state = State.READY
                served.users |= served.waiters
                self._answer_waiters(served, None)

    async def _unload(self, served: Served, why: str) -> None:
        while served.users:
            await self._next_change()
        served.loaded = self._metrics.of(served.name).bytes = None
        try:
            await asyncio.to_thread(self._engine.remove, served.name)
        finally:
            await self._forget(served)
            log.info("%s is unloaded, since %s", served.name, why)
            served.state = State.KNOWN
            self._load_if_wanted(served)

    async def _forget(self, served: Served) -> None:
        await self._tell_workers(Models.without, served.name)
        await asyncio.to_thread(machine.release_memory)
        self._ledger.held.pop(served.name, None)
        self._changed.set()

    async def _tell_workers(self, change: Callable[..., Models], argument: object) -> None:
        await asyncio.to_thread(self._preparation.change, change, argument)

    def _seconds_left(self, served: Served) -> float:
        return served.keep_alive - (0.0 if served.users else clock() - served.last_used)

    def _entry(self, name: str, slots: int) -> Served:
        if name not in self._served:
            queue = Queue(slots + self._settings.max_queue, self._settings.weights)
            self._served[name] = Served(name, queue)
        return self._served[name]

    def _in(self, state: State) -> list[Served]:
        return [served for served in self._served.values() if served.state is state]

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
