"""One caller's requests, for a caller that blocks and for one that awaits."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from weakref import WeakValueDictionary

from chairlift.engine.engine import Engine
from chairlift.errors import ChairliftError, EngineError, RequestError
from chairlift.messages import EngineOutput, EngineRequest, pixel_bytes

_WAKE_SECONDS = 0.2  # a Ctrl-C that comes just before a wait is seen only after it
PIXELS_AHEAD = 2**27  # bytes


class Session:
    """Closing it aborts those that are left."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pending: SimpleQueue[list[EngineOutput]] = SimpleQueue()
        self._open: set[EngineRequest] = set()
        self._pixels = 0  # the bytes that their pictures hold

    def submit(self, requests: Sequence[EngineRequest]) -> None:
        self._engine.submit(requests, self._pending.put)
        self._open.update(requests)
        self._pixels += pixel_bytes(requests)

    def outputs(self, keep: int = 0) -> Iterator[EngineOutput]:
        """All that have come, waiting for more while over `keep` requests are open.

        It also waits while their pictures hold too much memory. The failure of the model is no
        request's own, so it is raised.
        """
        while len(self._open) > keep or self._pixels > PIXELS_AHEAD or not self._pending.empty():
            try:
                outputs = self._pending.get(timeout=_WAKE_SECONDS)
            except Empty:
                continue
            for output in outputs:
                if output.last:
                    self._open.discard(output.request)
                    self._pixels -= pixel_bytes([output.request])
                if isinstance(output.error, EngineError):
                    raise EngineError(str(output.error))
                yield output

    def close(self) -> None:
        self._engine.abort(self._open)


class AsyncSession:
    """Likewise, on an event loop. It is ended once `backlog` outputs are unread."""

    def __init__(
        self, engine: Engine, requests: Sequence[EngineRequest], backlog: float = math.inf
    ) -> None:
        self.open = set(requests)
        self._backlog = backlog
        self._engine = engine
        self._pending: list[EngineOutput] = []
        self._arrived = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._dispatcher = _DISPATCHERS.setdefault(loop, _LoopDispatcher(loop))
        engine.submit(requests, self._dispatcher.receive)
        self._dispatcher.sessions.update(dict.fromkeys(requests, self))

    def put(self, output: EngineOutput) -> None:
        self._pending.append(output)
        if len(self._pending) == self._backlog:
            self.abort(RequestError("the stream was not read for too long"))
        self._arrived.set()

    def wake(self) -> None:
        self._arrived.set()

    async def outputs(self) -> list[EngineOutput]:
        """All that have come since the last call. There may be none after `wake`."""
        await self._arrived.wait()
        self._arrived.clear()
        outputs, self._pending = self._pending, []
        self.open.difference_update(output.request for output in outputs if output.last)
        return outputs

    def abort(self, error: ChairliftError | None = None) -> None:
        """Each request that is open still gets its last output, which has its usage."""
        self._engine.abort(self.open, error)

    def close(self) -> None:
        self.abort()
        for request in self.open:
            self._dispatcher.sessions.pop(request, None)


def run_all(
    engine: Engine, requests: Sequence[EngineRequest], on_end: Callable[[], object] = lambda: None
) -> list[EngineOutput]:
    """Their last outputs, in the order in which they finish."""
    ended = []
    with closing(Session(engine)) as session:
        session.submit(requests)
        for output in session.outputs():
            if output.last:
                ended.append(output)
                on_end()
    return ended


async def await_all(
    engine: Engine, requests: Sequence[EngineRequest], on_end: Callable[[], object] = lambda: None
) -> list[EngineOutput]:
    ended: list[EngineOutput] = []
    with closing(AsyncSession(engine, requests)) as session:
        while session.open:
            for output in await session.outputs():
                if output.last:
                    ended.append(output)
                    on_end()
    return ended


class _LoopDispatcher:
    """Wakes an event loop once a step, however many of its requests have news."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.sessions: dict[EngineRequest, AsyncSession] = {}
        self._loop = loop

    def receive(self, outputs: list[EngineOutput]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is waiting
            self._loop.call_soon_threadsafe(self._dispatch, outputs)

    def _dispatch(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            if session := self.sessions.get(output.request):
                session.put(output)
            if output.last:
                self.sessions.pop(output.request, None)


_DISPATCHERS: WeakValueDictionary[asyncio.AbstractEventLoop, _LoopDispatcher] = (
    WeakValueDictionary()
)
