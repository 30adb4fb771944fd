"""Answers rows on one engine a node. Each has a window of rows in flight, so none ever drains."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from chairlift.batch.local import LocalRunner
from chairlift.batch.tasks import METHOD, Answer, Task, Work
from chairlift.cluster.connect import nodes, on_this_node
from chairlift.config import EngineOptions
from chairlift.errors import ChairliftError, EngineError, ModelError
from chairlift.protocol.schemas import Object

log = logging.getLogger("chairlift")

_STARTS_PER_NODE = 3
_NODE_POLL_SECONDS = 5.0
_WARN_SECONDS = 30.0
_ENGINE_LOST = (RayError, EngineError)  # any other error is the fault of one row


class Worker:
    """The actor. It loads in `start`, so that a failure there arrives as itself."""

    async def start(
        self,
        model: str,
        options: EngineOptions,
        names: Sequence[str],
        embedder: str | None,
        work: Work,
        sample: Any,
        cpus: int,
    ) -> tuple[Object, str | None]:
        self._runner = LocalRunner(model, on_this_node(options, cpus), names, embedder)
        first_prompt = self._runner.begin(work, sample)
        return self._runner.identity, first_prompt

    async def answer(self, request: Any) -> Answer:
        return await self._runner.answer_one(request)


@dataclass(eq=False)
class _Engine:
    node: str
    actor: Any
    room: int = 0  # none until it has loaded


class RayRunner:
    """Ray would retry a row on the actor that lost it, which never returns if its node is gone.

    So the rows of a lost engine go to the others, and every node that appears gets an engine.
    """

    def __init__(
        self, model: str, options: EngineOptions, names: Sequence[str], embedder: str | None = None
    ) -> None:
        self.identity: Object = {}
        self._arguments: tuple[Any, ...] = model, options, names, embedder
        self._slots = options.slots
        self._first_prompt: str | None = None
        self._engines: dict[str, _Engine] = {}
        self._starts: Counter[str] = Counter()
        self._completed: SimpleQueue[tuple[_Engine, Task | None, Future[Any]]] = SimpleQueue()
        self._retries: deque[Task] = deque()
        self._outstanding = 0
        self._polled_at = -_NODE_POLL_SECONDS
        self._cause = "the cluster has no node with a CPU"

    def begin(self, work: Work, sample: Any) -> str | None:
        self._arguments += work, sample
        self._window = work.rows_per_slot * self._slots
        warn_at = time.monotonic() + _WARN_SECONDS
        while not self.identity:
            self._wait()
            if time.monotonic() > warn_at:
                warn_at += _WARN_SECONDS
                log.warning("no engine is ready yet: each needs the model and all of a node's CPUs")
        # When this process's own node dies, Ray may end it before it can say a word.
        log.info("if Ray ends the job, no row is lost: run the same command to resume")
        return self._first_prompt

    def answer(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Answer]]:
        fresh = iter(tasks)
        task = next(fresh, None)
        while task or self._retries or self._outstanding:
            engine = max(self._engines.values(), key=lambda engine: engine.room, default=None)
            if engine and engine.room and self._retries:
                self._send(engine, self._retries.popleft())
            elif engine and engine.room and task:
                self._send(engine, task)
                task = next(fresh, None)
            elif finished := self._wait():
                yield finished

    def close(self) -> None:
        for engine in self._engines.values():
            ray.kill(engine.actor)

    def _send(self, engine: _Engine, task: Task) -> None:
        engine.room -= 1
        self._outstanding += 1
        try:
            self._track(engine, task, engine.actor.answer.remote(task.request))
        except Exception as error:  # as for a request that cannot be pickled
            unsent: Future[Any] = Future()
            unsent.set_exception(error)
            self._completed.put((engine, task, unsent))

    def _track(self, engine: _Engine, task: Task | None, reference: Any) -> None:
        def report(reference: Any, future: Future[Any]) -> None:  # holds the reference until then
            self._completed.put((engine, task, future))

        reference.future().add_done_callback(partial(report, reference))

    def _wait(self) -> tuple[Task, Answer] | None:
        if not self._engines or time.monotonic() - self._polled_at > _NODE_POLL_SECONDS:
            self._start_engines()
        try:
            engine, task, future = self._completed.get(timeout=_NODE_POLL_SECONDS)
        except Empty:
            return None
        self._outstanding -= task is not None
        try:
            result = future.result()
        except Exception as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, ChairliftError) and not self.identity:
                raise cause from None
            if not task or isinstance(cause, _ENGINE_LOST):
                self._drop_engine(engine, cause)
                self._retries.extend([task] if task else [])
                return None
            result = Answer.failed(cause)
        if task:
            engine.room += 1
            return task, result
        identity, self._first_prompt = result
        self._compare(engine, identity)
        self.identity, engine.room = self.identity or identity, self._window
        log.info("an engine is ready on node %s", engine.node[:8])
        return None

    def _compare(self, engine: _Engine, identity: Object) -> None:
        other = [key for key, value in self.identity.items() if identity[key] != value]
        if other in (["instruction set"], ["instruction set", METHOD]):  # which follows from it
            log.warning(
                "node %s has another instruction set than the rest, so a row's answer depends on "
                "its node: with integer weights, the default, it would not",
                engine.node[:8],
            )
        elif other:
            remedy = ": pass --max-model-len" if other == ["max_model_len"] else ""
            raise ModelError(
                f"node {engine.node[:8]} has another {' and '.join(other)} than the rest{remedy}"
            )

    def _start_engines(self) -> None:
        self._polled_at = time.monotonic()
        for node, cpus in nodes().items():
            if node in self._engines or self._starts[node] >= _STARTS_PER_NODE:
                continue
            self._starts[node] += 1
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            settings = {
                "num_cpus": cpus,
                "max_concurrency": self._window,
                "scheduling_strategy": there,
            }
            actor: Any = ray.remote(Worker).options(**settings).remote()
            self._engines[node] = engine = _Engine(node, actor)
            self._track(engine, None, actor.start.remote(*self._arguments, cpus))
        if not self._engines:
            raise EngineError(f"no engine is left ({self._cause}): run the same command to resume")

    def _drop_engine(self, engine: _Engine, cause: BaseException) -> None:
        if self._engines.get(engine.node) is engine:
            self._cause = (str(cause).strip().splitlines() or [type(cause).__name__])[0]
            log.warning("the engine on node %s is lost: %s", engine.node[:8], self._cause)
            del self._engines[engine.node]
            ray.kill(engine.actor)
