"""One generation request, from its body to its last byte, whatever the client does meanwhile."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chairlift.engine.async_llm import AsyncSession
from chairlift.engine.stepper import clock
from chairlift.errors import ChairliftError
from chairlift.files.json import to_json
from chairlift.protocol.errors import ApiError
from chairlift.protocol.exchange import Exchange
from chairlift.server.http import decode, error_response, json_response
from chairlift.server.service import Service

PING_SECONDS = 10.0  # proxies cut a silent stream
UNREAD_CHUNKS = 8192  # a stream this far ahead of its reader is ended
UNREAD_SECONDS = 120.0

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    def __init__(self, service: Service, url: str, body: bytes) -> None:
        super().__init__()
        self._service = service
        self._url = url
        self._body = body
        self._session: AsyncSession | None = None
        self._error: ApiError | None = None
        self._streaming = False
        self._ping_due = False
        self._writing_since: float | None = None

    def interrupt(self, error: ApiError) -> None:
        self._error = error
        if self._session:
            self._session.wake()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        self._service.replies.add(self)
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            while not (answering.done() or leaving.done() or self._stuck()):
                await asyncio.wait(
                    [answering, leaving], timeout=PING_SECONDS, return_when="FIRST_COMPLETED"
                )
                self._ping_due = True
                if self._session:
                    self._session.wake()
            if answering.done():
                answering.result()
        finally:
            self._service.replies.discard(self)
            answering.cancel()
            leaving.cancel()

    def _stuck(self) -> bool:
        return self._writing_since is not None and clock() - self._writing_since > UNREAD_SECONDS

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.reserve(1):
                exchange = await asyncio.to_thread(self._open)
            with self._service.reserve(exchange.sequences):
                await self._generate(exchange, send)
            if exchange.stream:
                return await self._write(send, "data: [DONE]\n\n", more=False)
            response = await asyncio.to_thread(lambda: json_response(exchange.reply()))
        except ChairliftError as error:
            if self._streaming:
                return await self._write(send, _event(ApiError.of(error).body), more=False)
            response = error_response(error)
        await response(scope, receive, send)

    def _open(self) -> Exchange:
        body, self._body = self._body, b""
        return self._service.api.open(self._url, decode(body))

    async def _generate(self, exchange: Exchange, send: Send) -> None:
        session = self._session = AsyncSession(self._service.engine, exchange.jobs, UNREAD_CHUNKS)
        try:
            if exchange.stream:
                self._streaming = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
                )
            while not exchange.done:
                if self._error:
                    raise self._error
                events = "".join(map(_event, exchange.absorb(await session.updates())))
                if events or (self._streaming and self._ping_due):
                    await self._write(send, events or ": waiting\n\n")
        finally:
            session.close()
            self._service.metrics.count(exchange.results.values(), aborted=len(session.open))

    async def _write(self, send: Send, text: str, more: bool = True) -> None:
        self._ping_due, self._writing_since = False, clock()
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        self._writing_since = None


def _event(content: object) -> str:
    return f"data: {to_json(content)}\n\n"
