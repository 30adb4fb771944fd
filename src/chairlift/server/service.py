"""The server's state: whether it takes requests, and which ones it holds."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Protocol

from chairlift import machine
from chairlift.config import DEFAULT_MODEL
from chairlift.engine.engine import Engine
from chairlift.engine.stats import Stats
from chairlift.engine.stepper import clock
from chairlift.errors import EngineError
from chairlift.loading.loader import open_model
from chairlift.loading.together import load_together
from chairlift.protocol.errors import ApiError
from chairlift.protocol.history import LocalStore, Store
from chairlift.protocol.models import Models
from chairlift.server.catalog import Catalog
from chairlift.server.ledger import Ledger, tokenizer_bytes
from chairlift.server.metrics import Metrics
from chairlift.server.preparation import Preparation
from chairlift.server.pulling import Puller
from chairlift.server.queue import Queue
from chairlift.server.registry import Registry
from chairlift.server.settings import ModelSpec, Settings
from chairlift.workers.pool import WorkerPool

log = logging.getLogger("chairlift")

MAX_UNREAD = 2**29  # bytes of bodies that wait for a worker
MAX_PIXEL_BYTES = 2**30  # of requests that wait or run: a small file can be a large picture

_REPORT_EVERY = 10.0
_QUIET_AFTER = 0.5  # seconds with no request


class Interruptible(Protocol):
    def interrupt(self, error: ApiError) -> None: ...


class Service:
    """Used from the event loop only."""

    def __init__(
        self,
        specs: Sequence[ModelSpec],
        settings: Settings,
        store: Store | None = None,
        replica: str | None = None,
        workers: WorkerPool[Models] | None = None,
    ) -> None:
        self.settings = settings
        self.metrics = Metrics(settings.weights, replica)
        self.clients = settings.clients
        self.operators = settings.operators
        self.unread = Queue(MAX_UNREAD, settings.weights)
        self.pixels = Queue(MAX_PIXEL_BYTES, settings.weights)
        self.puller = Puller(settings.allow_pull)
        self.replies: set[Interruptible] = set()
        self.watchers = Counter[str]()  # each client's live pages
        self.deadline: float | None = None  # set once it is shutting down
        self._catalog: Catalog | None = None
        self._scanning, self._scanned_at = asyncio.Lock(), 0.0
        self._reported: tuple[float, dict[str, Stats]] = clock(), {}
        self._step: tuple[float | None, float] = None, 0.0  # its start, and how long it has lasted
        with ExitStack() as cleanup:
            self.preparation = Preparation(store or LocalStore(), workers)
            cleanup.callback(self.preparation.close)
            self.preparation.start(
                Models({}, settings.embed_token_ids, settings.truncate_embeddings)
            )
            self.engine = Engine()
            cleanup.callback(self.engine.close)
            if settings.on_demand:
                self._start_on_demand(specs)
            else:
                self._start_with(specs)
            self._cleanup = cleanup.pop_all()
        self._busy_at = clock()

    def _start_with(self, specs: Sequence[ModelSpec]) -> None:
        ledger, opened = Ledger(self.settings.memory_limit), []
        for spec in specs:
            make_tokenizer = partial(self.preparation.make_tokenizer, spec.name)
            model = open_model(spec.model, spec.options, spec.chat_template, make_tokenizer)
            opened.append((model, spec.options, spec.name))
        memory = None
        if self.settings.memory_limit:
            tokenizers = sum(tokenizer_bytes(model.graph.vocabulary) for model, _, _ in opened)
            memory = max(ledger.capacity - tokenizers, 1)
        models = load_together(opened, memory, self.settings.fetch_images)
        self.registry = self._registry(ledger)
        for loaded in models:
            self.engine.add(loaded.runner)
            self.registry.keep(loaded)
        names = {loaded.inputs: spec.names for loaded, spec in zip(models, specs, strict=True)}
        self.preparation.change(Models.serving, names)

    def _start_on_demand(self, specs: Sequence[ModelSpec]) -> None:
        self._catalog = Catalog(specs, self.settings.for_downloads, self.preparation.read_outline)
        offers = self._catalog.scan()
        self.preparation.change(Models.offering, [offer.listing for offer in offers])
        machine.release_memory()
        self.registry = self._registry(ledger := Ledger(self.settings.memory_limit))
        self.registry.offer(offers)
        log.info("%d models on offer, within %.1f GiB", len(offers), ledger.limit / 2**30)
        if not offers:
            log.info("download one with `chairlift pull %s`", DEFAULT_MODEL)

    def _registry(self, ledger: Ledger) -> Registry:
        return Registry(self.engine, ledger, self.preparation, self.metrics, self.settings)

    @property
    def models(self) -> Models:
        return self.preparation.models

    async def look_for_models(self) -> None:
        """Those that have been downloaded or removed. Callers who wait together share one scan."""
        if not self._catalog:
            return
        asked_at = clock()
        async with self._scanning:
            if self._scanned_at > asked_at:
                return
            began, offers = clock(), await asyncio.to_thread(self._catalog.scan)
            self.registry.offer(offers)
            if (listings := [offer.listing for offer in offers]) != self.models.listings:
                await asyncio.to_thread(self.preparation.change, Models.offering, listings)
            self._scanned_at = began

    def close(self) -> None:
        self._cleanup.close()

    def fault(self, model: str | None = None) -> ApiError | None:
        """One model's, or the whole server's. That has failed only when all its models have."""
        if self._failure(model):  # its cause may quote another's request
            message = "the engine failed: the server's log has the cause"
        elif self._stuck_for() > (timeout := self.settings.stall_timeout):
            message = f"the engine has been stuck in one step for over {timeout:g} s"
        else:
            return None
        return ApiError(503, message, code="engine_unavailable")

    def fatal(self) -> EngineError | None:
        """What only a new process can mend. A step that is merely slow gets some more time."""
        if self._stuck_for() > (patience := 2 * self.settings.stall_timeout):
            return EngineError(f"the engine has been stuck in one step for over {patience:g} s")
        return self._failure()

    def check_open(self) -> None:
        if self.deadline is not None:
            raise _shutting_down()
        if fault := self.fault():
            raise fault

    def admit(self, reply: Interruptible) -> None:
        self.replies.add(reply)
        self._busy_at = clock()

    def drain(self) -> None:
        """Stops admission. A second call ends the grace period."""
        self.deadline = clock() + (self.settings.grace_period if self.deadline is None else 0)

    @property
    def overdue(self) -> bool:
        return self.deadline is not None and clock() >= self.deadline

    def tick(self, seconds: float) -> None:
        """Called every so many `seconds`. Ticks time a step, since a paused process makes none."""
        began = self.engine.step_began
        lasted = self._stuck_for() + seconds if began == self._step[0] else 0.0
        self._step = began, lasted
        error = _shutting_down() if self.overdue else self.fault()
        if error:
            for reply in list(self.replies):
                reply.interrupt(error)
        if self.replies:
            self._busy_at = clock()
        self.registry.tick(quiet=clock() > self._busy_at + _QUIET_AFTER)
        if clock() - self._reported[0] >= _REPORT_EVERY:
            self._report()

    def _stuck_for(self) -> float:
        began, seconds = self._step
        return seconds if began is not None and began == self.engine.step_began else 0.0

    def _failure(self, model: str | None = None) -> EngineError | None:
        """A model that was loaded on demand can be loaded again, so it never ends the server."""
        loaded = self.registry.loaded
        if model:
            return self.engine.failure(model) if model in loaded else None
        if self.settings.on_demand:
            return self.engine.fault
        failures = [self.engine.failure(name) for name in loaded]
        return failures[0] if all(failures) else None

    def _report(self) -> None:
        """Logs a line for each model that has worked since the last report."""
        (then, earlier), now = self._reported, clock()
        latest = {name: self.engine.status(name).stats for name in self.registry.loaded}
        self._reported = now, latest
        for name, stats in latest.items():
            steps = prompt = output = 0
            if (before := earlier.get(name)) and before.steps <= stats.steps:  # or it is new
                steps, prompt, output = before.steps, before.prompt_tokens, before.generated_tokens
            if stats.steps > steps:
                log.info(
                    "%s%d running, %d waiting, KV %.0f%% used, "
                    "%.0f prompt and %.0f output tokens/s",
                    f"{name}: " if len(self.models.listings) > 1 else "",
                    stats.running,
                    stats.waiting,
                    100 * stats.kv_usage,
                    (stats.prompt_tokens - prompt) / (now - then),
                    (stats.generated_tokens - output) / (now - then),
                )


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")
