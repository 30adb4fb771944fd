"""One caller's jobs, for a caller that blocks and for one that awaits."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from weakref import WeakValueDictionary

from chairlift.engine.engine import Engine
from chairlift.engine.job import Job, Update
from chairlift.errors import EngineError, RequestError
from chairlift.request import Result

_WAKE_SECONDS = 0.2  # a Ctrl-C that comes just before a wait is seen only after it


class Session:
    """Closing it aborts those that are left."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pending: SimpleQueue[list[Update]] = SimpleQueue()
        self._open: set[Job] = set()

    def submit(self, jobs: list[Job]) -> None:
        self._engine.submit(jobs, self._pending.put)
        self._open.update(jobs)

    def updates(self, keep: int = 0) -> Iterator[Update]:
        """All that have come, waiting for more while over `keep` jobs are open."""
        while len(self._open) > keep or not self._pending.empty():
            try:
                updates = self._pending.get(timeout=_WAKE_SECONDS)
            except Empty:
                continue
            for update in updates:
                if update.result:
                    self._open.discard(update.job)
                yield update

    def results(self, keep: int = 0) -> Iterator[Result]:
        for job, _, result in self.updates(keep):
            if job.failure and (fatal := self._engine.failure):
                raise EngineError(str(fatal))
            if result:
                yield result

    def close(self) -> None:
        self._engine.abort(self._open)


class AsyncSession:
    """Likewise, on an event loop."""

    def __init__(self, engine: Engine, jobs: list[Job], backlog: float = math.inf) -> None:
        self.open = set(jobs)
        self._backlog = backlog
        self._engine = engine
        self._pending: list[Update] = []
        self._arrived = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._dispatcher = _DISPATCHERS.setdefault(loop, _LoopDispatcher(loop))
        engine.submit(jobs, self._dispatcher.receive)
        self._dispatcher.sessions.update(dict.fromkeys(jobs, self))

    def put(self, update: Update) -> None:
        self._pending.append(update)
        if len(self._pending) == self._backlog:
            self._engine.abort(self.open, RequestError("the stream was not read for too long"))
        self._arrived.set()

    def wake(self) -> None:
        self._arrived.set()

    async def updates(self) -> list[Update]:
        """All that have come since the last call. There may be none after `wake`."""
        await self._arrived.wait()
        self._arrived.clear()
        updates, self._pending = self._pending, []
        self.open.difference_update(update.job for update in updates if update.result)
        return updates

    def close(self) -> None:
        self._engine.abort(self.open)
        for job in self.open:
            self._dispatcher.sessions.pop(job, None)


class _LoopDispatcher:
    """Wakes an event loop once a step, however many of its requests have news."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.sessions: dict[Job, AsyncSession] = {}
        self._loop = loop

    def receive(self, updates: list[Update]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
            self._loop.call_soon_threadsafe(self._dispatch, updates)

    def _dispatch(self, updates: list[Update]) -> None:
        for update in updates:
            if session := self.sessions.get(update.job):
                session.put(update)
            if update.result:
                self.sessions.pop(update.job, None)


_DISPATCHERS: WeakValueDictionary[asyncio.AbstractEventLoop, _LoopDispatcher] = (
    WeakValueDictionary()
)
