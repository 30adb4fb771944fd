"""The server's state: whether it takes requests, and which ones it holds."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from chairlift.engine.engine import Engine
from chairlift.engine.stepper import clock
from chairlift.errors import EngineError
from chairlift.loading.loaded import LoadedModel
from chairlift.loading.loader import open_model
from chairlift.loading.together import load_together
from chairlift.protocol.errors import ApiError
from chairlift.protocol.history import LocalStore, Store
from chairlift.protocol.models import Models
from chairlift.server.metrics import Metrics, ModelMetrics
from chairlift.server.preparation import Preparation
from chairlift.server.queue import Queue
from chairlift.server.settings import ModelSpec, Settings

log = logging.getLogger("chairlift")

MAX_UNREAD = 2**29  # bytes of bodies that wait for a worker

_REPORT_EVERY = 10.0


class Interruptible(Protocol):
    def interrupt(self, error: ApiError) -> None: ...


class Served(NamedTuple):
    """What the server keeps for each model."""

    loaded: LoadedModel
    queue: Queue
    metrics: ModelMetrics


class Service:
    """Used from the event loop only."""

    def __init__(
        self,
        specs: Sequence[ModelSpec],
        settings: Settings,
        store: Store | None = None,
        replica: str | None = None,
    ) -> None:
        self.settings = settings
        with ExitStack() as cleanup:
            self.preparation = Preparation(store or LocalStore())  # it starts while models load
            cleanup.callback(self.preparation.close)
            opened = [(open_model(s.model, s.options, s.chat_template), s) for s in specs]
            models = load_together([(m, s.options, (*s.names, m.name)[0]) for m, s in opened])
            self.engine = Engine(loaded.runner for loaded in models)
            cleanup.callback(self.engine.close)
            names = {loaded.inputs: s.names for loaded, s in zip(models, specs, strict=True)}
            self.models = Models(names, settings.embed_token_ids)
            self.preparation.start(self.models)
            self._cleanup = cleanup.pop_all()
        self.metrics = Metrics(settings.weights, replica)
        self.clients = settings.clients
        self.operators = settings.operators
        self.unread = Queue(MAX_UNREAD, settings.weights)
        self.served = {
            loaded.inputs.model.name: Served(
                loaded,
                Queue(loaded.options.slots + settings.max_queue, settings.weights),
                self.metrics.watch(self.engine, loaded.inputs.model),
            )
            for loaded in models
        }
        self.replies: set[Interruptible] = set()
        self.watchers = Counter[str]()  # each client's live pages
        self.deadline: float | None = None  # set once it is shutting down
        self._reported = clock(), [self.engine.status(name).stats for name in self.served]
        self._step: tuple[float | None, float] = None, 0.0  # its start, and how long it has lasted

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

    def drain(self) -> None:
        """Stops admission. A second call ends the grace period."""
        self.deadline = clock() + (self.settings.grace_period if self.deadline is None else 0)

    @property
    def overdue(self) -> bool:
        return self.deadline is not None and clock() >= self.deadline

    def tick(self, seconds: float) -> None:
        """Called every so many `seconds`. Ticks time a step, since a paused process makes none."""
        began = self.engine.step_began
        self._step = began, self._stuck_for() + seconds if began == self._step[0] else 0.0
        if error := _shutting_down() if self.overdue else self.fault():
            for reply in list(self.replies):
                reply.interrupt(error)
        if clock() - self._reported[0] >= _REPORT_EVERY:
            self._report()

    def _stuck_for(self) -> float:
        began, seconds = self._step
        return seconds if began is not None and began == self.engine.step_began else 0.0

    def _failure(self, model: str | None = None) -> EngineError | None:
        failures = [self.engine.failure(name) for name in ([model] if model else self.served)]
        return failures[0] if all(failures) else None

    def _report(self) -> None:
        then, earlier = self._reported
        now, latest = self._reported = (
            clock(),
            [self.engine.status(name).stats for name in self.served],
        )
        for name, before, stats in zip(self.served, earlier, latest, strict=True):
            if stats.steps > before.steps:
                log.info(
                    "%s%d running, %d waiting, KV %.0f%% used, "
                    "%.0f prompt and %.0f output tokens/s",
                    f"{name}: " if len(latest) > 1 else "",
                    stats.running,
                    stats.waiting,
                    100 * stats.kv_usage,
                    (stats.prompt_tokens - before.prompt_tokens) / (now - then),
                    (stats.generated_tokens - before.generated_tokens) / (now - then),
                )


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")
