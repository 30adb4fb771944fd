"""A request that the engine answers, whole or as a stream."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from starlette.types import Scope, Send

from chairlift.engine.session import AsyncSession
from chairlift.errors import EngineError
from chairlift.messages import EngineOutput, total_usage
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
        self._ended: list[EngineOutput] = []

    def _wake(self) -> None:
        if self._session:
            self._ping_due = True
            self._session.wake()

    async def _answer(self, send: Send) -> None:
        exchange, opening = await self._read(self._open)
        self._visit.model = exchange.target.name
        if isinstance(exchange, Streamable) and exchange.stream:
            return await self._stream(exchange, opening, send)
        async with self._running(exchange) as session:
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
            async with self._running(exchange) as session:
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
        client = self._service.clients[self._key]
        exchange.requests = [replace(request, client=client) for request in exchange.requests]
        if isinstance(exchange, Streamable) and exchange.stream:
            return exchange, self._frames(exchange, exchange.opening())
        return exchange, []

    @asynccontextmanager
    async def _running(self, exchange: Exchange) -> AsyncIterator[AsyncSession]:
        self._service.check_open()
        served = self._service.served[model := exchange.target.inputs.model.name]
        with served.queue.reserve(self._key, exchange.places(served.queue.capacity)):
            try:
                self._session = AsyncSession(self._service.engine, exchange.requests, UNREAD_CHUNKS)
                yield self._session
            except EngineError as error:  # whose own message may quote another's request
                raise self._service.fault(model) or error from None
            finally:
                if self._session:
                    await self._close(self._session)
                    self._account(served)

    async def _updates(self, session: AsyncSession) -> list[EngineOutput]:
        if self._error:
            raise self._error
        outputs = await session.outputs()
        self._ended += (output for output in outputs if output.last)
        return outputs

    async def _close(self, session: AsyncSession) -> None:
        """What was done for a client that left is spent all the same, so its usage is awaited."""
        try:
            session.abort()
            while session.open and not self._error:
                await self._updates(session)
        finally:
            session.close()

    async def _chunks(self, exchange: Streamable, updates: list[EngineOutput]) -> list[bytes]:
        size = exchange.size(sum(len(update.delta.token_ids) for update in updates if update.delta))
        if size <= INLINE:
            return ["".join(map(exchange.frame, exchange.chunks(updates))).encode()]
        return await self._work(
            "reply", size, lambda: self._frames(exchange, exchange.chunks(updates))
        )

    def _frames(self, exchange: Streamable, chunks: Iterable[Object], *rest: str) -> list[bytes]:
        frame = partial(exchange.frame, encode=lambda chunk: "".join(encode(chunk)))
        return parts(chain(map(frame, chunks), rest))

    def _account(self, served: Served) -> None:
        ended, visit = self._ended, self._visit
        served.metrics.count(ended)
        visit.prompt_tokens, visit.cached_tokens, visit.output_tokens, _ = total_usage(ended)
        if ended:
            visit.queued = min(output.timings.queued for output in ended)
            visit.first_token = min(output.timings.first_token for output in ended)
