"""A request that the engine answers, whole or as a stream."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from starlette.types import Scope, Send

from chairlift.engine.async_llm import AsyncSession
from chairlift.engine.job import Update
from chairlift.errors import ChairliftError
from chairlift.protocol.errors import ApiError
from chairlift.protocol.exchange import Exchange
from chairlift.protocol.schemas import Object
from chairlift.server.codec import encode, parts
from chairlift.server.reply import INLINE, Reply, start
from chairlift.server.service import Served, Service

UNREAD_CHUNKS = 8192  # a stream this far ahead of its reader is ended

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Generation(Reply):
    def __init__(self, service: Service, scope: Scope, body: bytes, url: str) -> None:
        super().__init__(service, scope, body)
        self._url = url
        self._session: AsyncSession | None = None
        self._ping_due = False

    def _wake(self) -> None:
        if self._session:
            self._ping_due = True
            self._session.wake()

    async def _answer(self, send: Send) -> None:
        exchange, opening = await self._read(self._open)
        self._visit.model = exchange.target.name
        try:
            with self._running(exchange) as session:
                if exchange.stream:
                    await start(send, _STREAM_HEADERS)
                    await self._write(send, opening)
                await self._follow(session, exchange, send)
        except ChairliftError as error:
            if not (exchange.stream and self._session):
                raise
            self._visit.fail(error := ApiError.of(error))
            return await self._write(send, [exchange.failure(error).encode()], last=True)
        size = exchange.size(exchange.usage.output)
        if exchange.stream:
            ending = await self._work(
                "reply", size, lambda: self._frames(exchange, exchange.closing(), exchange.ending)
            )
            return await self._write(send, ending, last=True)
        whole = await self._work(
            "reply", size, lambda: parts(encode(exchange.lazy_reply()), self._caller)
        )
        await self._send_json(send, whole)

    def _open(self, body: Any) -> tuple[Exchange, list[bytes]]:
        exchange = self._service.api.open(self._url, body, self._caller)
        for job in exchange.jobs:
            job.client = self._service.clients[self._caller.name]
        return exchange, self._frames(exchange, exchange.opening() if exchange.stream else [])

    @contextmanager
    def _running(self, exchange: Exchange) -> Iterator[AsyncSession]:
        self._service.check_open()
        served = self._service.served[exchange.target.intake]
        with served.queue.reserve(self._caller.name, exchange.sequences):
            self._session = AsyncSession(served.engine, exchange.jobs, UNREAD_CHUNKS)
            try:
                yield self._session
            finally:
                self._account(served, exchange)
                self._session.close()

    async def _follow(self, session: AsyncSession, exchange: Exchange, send: Send) -> None:
        while not exchange.done:
            if self._error:
                raise self._error
            updates = await session.updates()
            if not exchange.stream:
                exchange.absorb(updates)
                continue
            content = await self._render(exchange, updates)
            if any(content) or self._ping_due:
                self._ping_due = False
                await self._write(send, content if any(content) else [exchange.ping().encode()])

    async def _render(self, exchange: Exchange, updates: list[Update]) -> list[bytes]:
        size = exchange.size(sum(len(update.delta.token_ids) for update in updates if update.delta))
        if size <= INLINE:
            return ["".join(map(exchange.frame, exchange.absorb(updates))).encode()]
        return await self._work(
            "reply", size, lambda: self._frames(exchange, exchange.absorb(updates))
        )

    def _frames(self, exchange: Exchange, chunks: Iterable[Object], *rest: str) -> list[bytes]:
        frame = partial(exchange.frame, encode=lambda chunk: "".join(encode(chunk)))
        return parts(chain(map(frame, chunks), rest), self._caller)

    def _account(self, served: Served, exchange: Exchange) -> None:
        results, visit = dict(exchange.results), self._visit
        served.metrics.count(results, aborted=len(exchange.jobs) - len(results))
        visit.prompt_tokens, visit.cached_tokens, visit.output_tokens, _ = exchange.usage
        if results:
            visit.queued = min(result.timings.queued for result in results.values())
            visit.first_token = min(result.timings.first_token for result in results.values())
        for job in exchange.jobs:  # what was made for a client that left is spent all the same
            made = sum(len(writer.whole.token_ids) for writer in list(job.writers.values()))
            if made and job not in results:
                visit.prompt_tokens += len(job.prompt)
                visit.output_tokens += made
