"""Calls in worker processes, under one limit of time and one of memory."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import psutil

from chairlift.errors import ChairliftError, RequestError, WorkerError
from chairlift.workers.channel import Channel
from chairlift.workers.fork_server import ForkServer

log = logging.getLogger("chairlift")

S = TypeVar("S")
T = TypeVar("T")

MAX_SECONDS = 10  # for one call. Waiting for a core does not count, so load changes no answer
MAX_MEMORY = 2**30  # bytes, beyond those that a worker starts with

_ABANDONED = "nobody waits for the request any more"
_TICK_SECONDS = 0.1  # how often the limits are checked
_KEPT_WORKERS = 2  # idle ones, for the next calls
_KEPT_MEMORY = 2**26  # a worker that has grown by more is not kept
_UNREADABLE = (psutil.Error, OSError)  # a process has ended, or no descriptor is free to ask with


class OverLimit(RequestError):
    """A call needed more time or memory than it may have."""


class _Worker:
    def __init__(self, channel: Channel, pid: int, changes: int) -> None:
        self.channel = channel
        self.changes = changes  # of the state, which it has
        self.process = psutil.Process(pid)
        self._first_memory = self.process.memory_info().rss

    @property
    def growth(self) -> int:
        try:
            return self.process.memory_info().rss - self._first_memory
        except _UNREADABLE:
            return 0

    def kill(self) -> None:
        with suppress(*_UNREADABLE):
            self.process.kill()

    def close(self) -> None:
        self.channel.close()  # first, since killing needs a descriptor to check whose the pid is
        self.kill()


@dataclass(eq=False)
class _Call:
    worker: _Worker
    abandoned: threading.Event | None
    seconds: float = 0.0
    cpu_seconds: float | None = None  # the worker's, at the last tick
    killed_for: ChairliftError | None = None

    def tick(self) -> ChairliftError | None:
        """Why it has to end, if it does. Ticks time it, since a paused parent makes none."""
        process, before = self.worker.process, self.cpu_seconds
        self.cpu_seconds = sum(process.cpu_times()[:2])
        if before is not None and self.cpu_seconds > before:
            self.seconds += self.cpu_seconds - before
        elif process.status() != psutil.STATUS_RUNNING:  # it sleeps, or was stopped
            self.seconds += _TICK_SECONDS
        if self.seconds > MAX_SECONDS:
            return _over_limit(f"takes over {MAX_SECONDS:g} seconds")
        if self.worker.growth > MAX_MEMORY:
            return _over_limit(f"needs over {MAX_MEMORY >> 20:,} MiB of memory")
        if self.abandoned and self.abandoned.is_set():
            return WorkerError(_ABANDONED)
        return None


class WorkerPool(Generic[S]):
    """Every worker has a copy of one state. A call gets an idle worker, or else a new one.

    So callers decide how many there are, by how many threads they call from at once.
    """

    def __init__(self, module: str) -> None:
        """`module` is what workers need. It is imported while the caller makes the state."""
        self._module = module
        self._servers = [ForkServer(module)]  # the last one forks; the others may have workers left
        self._forking = threading.Lock()
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._calls: set[_Call] = set()
        self._changes = 0
        self._closed = threading.Event()

    def start(self, state: S) -> None:
        """Returns once a first worker is ready."""
        self.state = state
        self._servers[-1].load(state)
        self._idle.append(self._new_worker())
        threading.Thread(target=self._watch, name="chairlift-watchdog", daemon=True).start()

    def run(
        self,
        function: Callable[..., T],
        *arguments: Any,
        answer: Callable[..., Any] | None = None,
        abandoned: threading.Event | None = None,
    ) -> T:
        """Gives `function(state, *arguments)`, or raises its ChairliftError.

        `answer` serves the worker's `ask_parent`. Setting `abandoned` kills the worker.
        """
        if abandoned and abandoned.is_set():
            raise WorkerError(_ABANDONED)
        call, reusable = _Call(self._take_worker(), abandoned), False
        channel = call.worker.channel
        with self._lock:
            self._calls.add(call)
        try:
            channel.send("call", (function, arguments))
            kind, content = channel.receive()
            while kind in ("log", "ask"):
                if kind == "log":
                    log.log(content[0], "%s", content[1])
                else:
                    channel.send("value", answer(*content) if answer else None)
                kind, content = channel.receive()
            reusable = True
        except (EOFError, ConnectionError):
            lost = WorkerError("the process that was preparing the request was killed or crashed")
            raise call.killed_for or lost from None
        finally:
            self._end(call, reusable)
        if kind == "error":
            raise content
        return content

    def change(self, function: Callable[..., S], *arguments: Any) -> None:
        """The state becomes `function(state, *arguments)`, here and for all later calls."""
        with self._forking:
            with self._servers[-1].changing(function, arguments):
                changed = function(self.state, *arguments)
            with self._lock:
                self.state = changed
                self._changes += 1
                while self._idle:
                    self._idle.pop().close()

    def close(self) -> None:
        with self._forking, self._lock:
            self._closed.set()
            while self._idle:
                self._idle.pop().close()
            for server in self._servers:
                server.close()

    def _take_worker(self) -> _Worker:
        with self._lock:
            while self._idle:
                worker = self._idle.pop()  # the latest, whose caches are the warmest
                if worker.channel.is_open:
                    return worker
                worker.close()
        return self._new_worker()

    def _new_worker(self) -> _Worker:
        with self._forking:
            if self._closed.is_set():
                raise WorkerError("the workers have been closed")
            try:
                if self._servers[-1].has_ended:
                    self._servers.append(ForkServer(self._module))
                    self._servers[-1].load(self.state)
                return _Worker(*self._servers[-1].fork(), self._changes)
            except (OSError, EOFError, psutil.Error) as error:
                cause = getattr(error, "strerror", None) or "it ended or hung"
                raise WorkerError(f"no process could start to prepare requests: {cause}") from None

    def _end(self, call: _Call, reusable: bool) -> None:
        reusable = reusable and call.worker.growth < _KEPT_MEMORY
        with self._lock:
            self._calls.remove(call)
            wanted = len(self._idle) < _KEPT_WORKERS and not self._closed.is_set()
            reusable = reusable and call.worker.changes == self._changes
            if wanted and reusable and not call.killed_for:
                self._idle.append(call.worker)
            else:
                call.worker.close()

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with self._lock:
                for call in self._calls:
                    with suppress(*_UNREADABLE):
                        call.killed_for = call.killed_for or call.tick()
                    if call.killed_for:
                        call.worker.kill()


def _over_limit(what: str) -> OverLimit:
    message = f"preparing the request {what}: its messages or its schema are too hard"
    return OverLimit(message, code="request_too_hard")
