"""The asyncio interface."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Self
from weakref import WeakValueDictionary

from chairlift.engine.engine import Engine
from chairlift.engine.job import Job, Update
from chairlift.engine.llm import BaseLLM
from chairlift.errors import RequestError
from chairlift.request import Delta, Prompt, Result, SamplingParams


class AsyncSession:
    """One caller's jobs. Closing it aborts those that are left."""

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


class AsyncLLM(BaseLLM):
    """One request a call, and all calls batched together. Cancelling a call aborts its request."""

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Result:
        (update,) = [update async for update in self._updates(prompt, params, streaming=False)]
        assert update.result
        return update.result

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncIterator[Delta]:
        async with aclosing(self._updates(prompt, params, streaming=True)) as updates:
            async for update in updates:
                if update.delta:
                    yield update.delta

    async def _updates(
        self, prompt: Prompt, params: SamplingParams | None, streaming: bool
    ) -> AsyncGenerator[Update, None]:
        job = await asyncio.to_thread(self._engine.intake.job, prompt, params)
        job.streaming = streaming
        session = AsyncSession(self._engine, [job])
        try:
            while session.open:
                for update in await session.updates():
                    yield update
        finally:
            session.close()
        if job.failure:
            raise job.failure

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
