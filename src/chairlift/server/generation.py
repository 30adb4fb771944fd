"""A request that the engine answers, whole or as a stream."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from starlette.types import Scope, Send

from chairlift.engine.job import Update
from chairlift.engine.session import AsyncSession
from chairlift.errors import EngineError
from chairlift.protocol.errors import ApiError
from chairlift.protocol.exchange import Exchange, Streamable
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
        if isinstance(exchange, Streamable) and exchange.stream:
            return await self._stream(exchange, opening, send)
        with self._running(exchange) as session:
            while not exchange.done:
                exchange.absorb(await self._updates(session))
        whole = await self._work(
            "reply",
            exchange.size(exchange.usage.output),
            lambda: parts(encode(exchange.lazy_reply())),
        )
        await self._send_json(send, whole)

    async def _stream(self, exchange: Streamable, opening: list[bytes], send: Send) -> None:
        try:
            with self._running(exchange) as session:
                await start(send, _STREAM_HEADERS)
                await self._write(send, opening)
                while not exchange.done:
                    content = await self._chunks(exchange, await self._updates(session))
                    if any(content) or self._ping_due:
                        self._ping_due = False
                        await self._write(
                            send, content if any(content) else [exchange.ping().encode()]
                        )
            ending = await self._work(
                "reply",
                exchange.size(exchange.usage.output),
                lambda: self._frames(exchange, exchange.closing(), exchange.ending),
            )
        except Exception as error:
            if not self._session:
                raise
            self._visit.fail(failure := ApiError.of(error))
            ending = [exchange.failure(failure).encode()]
        await self._write(send, ending, last=True)

    def _open(self, body: Any) -> tuple[Exchange, list[bytes]]:
        exchange = self._service.api.open(self._url, body, self._key)
        for job in exchange.jobs:
            job.client = self._service.clients[self._key]
        if isinstance(exchange, Streamable) and exchange.stream:
            return exchange, self._frames(exchange, exchange.opening())
        return exchange, []

    @contextmanager
    def _running(self, exchange: Exchange) -> Iterator[AsyncSession]:
        self._service.check_open()
        served = self._service.served[exchange.target.intake]
        with served.queue.reserve(self._key, exchange.places(served.queue.capacity)):
            try:
                self._session = AsyncSession(served.engine, exchange.jobs, UNREAD_CHUNKS)
                yield self._session
            except EngineError as error:  # whose own message may quote another's request
                raise self._service.fault() or error from None
            finally:
                if self._session:
                    self._account(served, exchange)
                    self._session.close()

    async def _updates(self, session: AsyncSession) -> list[Update]:
        if self._error:
            raise self._error
        return await session.updates()

    async def _chunks(self, exchange: Streamable, updates: list[Update]) -> list[bytes]:
        size = exchange.size(sum(len(update.delta.token_ids) for update in updates if update.delta))
        if size <= INLINE:
            return ["".join(map(exchange.frame, exchange.chunks(updates))).encode()]
        return await self._work(
            "reply", size, lambda: self._frames(exchange, exchange.chunks(updates))
        )

    def _frames(self, exchange: Streamable, chunks: Iterable[Object], *rest: str) -> list[bytes]:
        frame = partial(exchange.frame, encode=lambda chunk: "".join(encode(chunk)))
        return parts(chain(map(frame, chunks), rest))

    def _account(self, served: Served, exchange: Exchange) -> None:
        results, visit = dict(exchange.results), self._visit
        served.metrics.count(results, aborted=len(exchange.jobs) - len(results))
        visit.prompt_tokens, visit.cached_tokens, visit.output_tokens, _ = exchange.usage
        if results:
            visit.queued = min(result.timings.queued for result in results.values())
            visit.first_token = min(result.timings.first_token for result in results.values())
        for job in exchange.jobs:  # what was done for a client that left is spent all the same
            if job not in results and (writers := job.writers.copy()):
                made = sum(len(writer.whole.token_ids) for writer in writers.values())
                read = max(sequence.computed for sequence in writers)
                visit.prompt_tokens += len(job.prompt) if made else min(read, len(job.prompt))
                visit.output_tokens += made
