"""The server's state: whether it takes requests, and which ones it holds."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from chairlift.engine.engine import Engine
from chairlift.engine.loading import open_model
from chairlift.engine.registry import start_engines
from chairlift.engine.stepper import clock
from chairlift.errors import EngineError
from chairlift.protocol.api import Api
from chairlift.protocol.errors import ApiError
from chairlift.protocol.responses.store import Store
from chairlift.server.metrics import EngineMetrics, Metrics
from chairlift.server.queue import Queue
from chairlift.server.settings import Offer, Settings
from chairlift.server.workers import Workers

log = logging.getLogger("chairlift")

MAX_UNREAD = 2**29  # bytes of bodies that wait to be checked and tokenised

_REPORT_EVERY = 10.0


class Interruptible(Protocol):
    def interrupt(self, error: ApiError) -> None: ...


class Served(NamedTuple):
    """What the server keeps for each engine."""

    engine: Engine
    queue: Queue
    metrics: EngineMetrics


class Service:
    """Used from the event loop only."""

    def __init__(
        self,
        offers: Sequence[Offer],
        settings: Settings,
        store: Store | None = None,
        replica: str | None = None,
    ) -> None:
        self.settings = settings
        self.engines = start_engines(
            [(open_model(o.model, o.options, o.chat_template), o.options) for o in offers]
        )
        names = {engine.intake: o.names for engine, o in zip(self.engines, offers, strict=True)}
        self.api = Api(names, store, settings.embed_token_ids)
        self.metrics = Metrics(settings.weights, replica)
        self.workers = Workers()
        self.clients = settings.clients
        self.operators = settings.operators
        self.unread = Queue(MAX_UNREAD, settings.weights)
        self.served = {
            engine.intake: Served(
                engine,
                Queue(engine.options.slots + settings.max_queue, settings.weights),
                self.metrics.watch(engine, self.api.own_names[engine.intake]),
            )
            for engine in self.engines
        }
        self.replies: set[Interruptible] = set()
        self.watchers = Counter[str]()  # each client's live pages
        self.deadline: float | None = None  # set once it is shutting down
        self._reported = clock(), [engine.stats for engine in self.engines]
        # How long each step in progress has lasted, by its engine and its start.
        self._steps: dict[tuple[Engine, float | None], float] = {}

    def close(self) -> None:
        for engine in self.engines:
            engine.close()

    def fault(self) -> ApiError | None:
        """The engines run on the same threads, so one's fault is the whole server's."""
        if any(engine.failure for engine in self.engines):  # its cause may quote another's request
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
        return next((engine.failure for engine in self.engines if engine.failure), None)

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
        steps = ((engine, engine.step_began) for engine in self.engines)
        self._steps = {
            step: self._steps.get(step, -seconds) + seconds for step in steps if step[1] is not None
        }
        if error := _shutting_down() if self.overdue else self.fault():
            for reply in list(self.replies):
                reply.interrupt(error)
        if clock() - self._reported[0] >= _REPORT_EVERY:
            self._report()

    def _stuck_for(self) -> float:
        return max(self._steps.get((engine, engine.step_began), 0.0) for engine in self.engines)

    def _report(self) -> None:
        then, earlier = self._reported
        now, latest = self._reported = clock(), [engine.stats for engine in self.engines]
        for name, before, stats in zip(self.api.own_names.values(), earlier, latest, strict=True):
            if stats.steps > before.steps:
                log.info(
                    "%s%d running, %d waiting, KV %.0f%% used, "
                    "%.0f prompt and %.0f output tokens/s",
                    f"{name}: " * (len(latest) > 1),
                    stats.running,
                    stats.waiting,
                    100 * stats.kv_usage,
                    (stats.prompt_tokens - before.prompt_tokens) / (now - then),
                    (stats.generated_tokens - before.generated_tokens) / (now - then),
                )


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")
