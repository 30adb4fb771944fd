"""One request with a body, to its last byte, whatever the client does meanwhile."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chairlift.engine.stepper import clock
from chairlift.protocol.errors import ApiError
from chairlift.server.http import error_response
from chairlift.server.request_log import CLIENT_LEFT, RequestLog
from chairlift.server.service import Service

PING_SECONDS = 10.0  # proxies cut a silent stream
UNREAD_SECONDS = 120.0


class Reply(Response, ABC):
    """Its work ends when the client leaves or stops reading."""

    def __init__(self, service: Service, scope: Scope) -> None:
        super().__init__()
        self._service = service
        self._entry = RequestLog.of(scope)
        self._error: ApiError | None = None
        self._cutoff: asyncio.Timeout | None = None
        self._writing_since: float | None = None
        self._complete = False

    def interrupt(self, error: ApiError) -> None:
        self._error = error
        if self._cutoff and not self._cutoff.expired():
            self._cutoff.reschedule(0)
        self._wake()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer_or_refuse(scope, receive, send))
        self._service.admit(self)
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            while not (answering.done() or leaving.done() or self._stuck()):
                await asyncio.wait(
                    [answering, leaving], timeout=PING_SECONDS, return_when="FIRST_COMPLETED"
                )
                self._wake()
            if answering.done():
                answering.result()
        finally:
            self._service.replies.discard(self)
            leaving.cancel()
            if answering.cancel():
                await asyncio.wait([answering])  # which notes what was done, for the log
            if not self._complete:
                self._entry.status = CLIENT_LEFT

    @abstractmethod
    async def _answer(self, send: Send) -> None: ...

    def _wake(self) -> None:
        """Called when there is an error, and at least every PING_SECONDS."""

    @asynccontextmanager
    async def _interruptible(self) -> AsyncIterator[None]:
        """`interrupt` cancels whatever is awaited inside, and its error is raised instead."""
        try:
            async with asyncio.timeout(None) as self._cutoff:
                yield
        except TimeoutError as timeout:
            raise self._error or timeout from None
        finally:
            self._cutoff = None

    def _stuck(self) -> bool:
        return self._writing_since is not None and clock() - self._writing_since > UNREAD_SECONDS

    async def _answer_or_refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(send)
        except Exception as error:
            self._complete = True
            await error_response(error, scope)(scope, receive, send)

    async def _send_json(self, send: Send, content: list[bytes]) -> None:
        length = str(sum(map(len, content)))
        await start(send, {"content-type": "application/json", "content-length": length})
        await self._write(send, content, last=True)

    async def _write(self, send: Send, content: list[bytes], last: bool = False) -> None:
        for number, part in enumerate(content, 1):
            more = number < len(content)
            self._writing_since, self._complete = clock(), last and not more
            await send(
                {"type": "http.response.body", "body": part, "more_body": not self._complete}
            )
            if more:
                await asyncio.sleep(0)  # `send` returns at once while the client keeps up
        self._writing_since = None


async def start(send: Send, headers: dict[str, str]) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})
