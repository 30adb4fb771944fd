"""The reply on any route of an API: prepared by a worker, run by the engine, whole or streamed."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from functools import partial
from itertools import takewhile

from starlette.types import Scope, Send

from chairlift.engine.session import AsyncSession
from chairlift.engine.stepper import clock
from chairlift.errors import EngineError
from chairlift.loading.loaded import LoadedModel
from chairlift.messages import EngineOutput, GenerationRequest, total_usage
from chairlift.protocol.errors import ApiError
from chairlift.protocol.models import NotLoaded
from chairlift.protocol.ollama import reply as ollama
from chairlift.protocol.ollama.models import PULLED
from chairlift.protocol.route import KeepLoaded, Pull, Route
from chairlift.protocol.writer import ReplyWriter, StreamWriter
from chairlift.server.preparation import Outcome
from chairlift.server.registry import Lease
from chairlift.server.reply import Reply, start
from chairlift.server.service import Service

UNREAD_CHUNKS = 8192  # a stream this far ahead of its reader is ended

_BYTES_PER_REQUEST = 2**14  # that it holds while it waits, beside its body
_INLINE = 2**13  # bytes of a stream that the event loop encodes itself
_PART = 2**18  # bytes that are encoded, and written, at a time
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}

# Large replies take turns by parts. More threads would only take the GIL from the engine.
_encoders = ThreadPoolExecutor(2, "chairlift-encoder")


class ApiReply(Reply):
    def __init__(self, service: Service, scope: Scope, route: Route, body: bytes) -> None:
        super().__init__(service, scope)
        self._route, self._body = route, body
        self._key = self._entry.client
        self._session: AsyncSession | None = None
        self._lease: Lease | None = None
        self._load_seconds = 0.0
        self._ping_due = False
        self._ended: list[EngineOutput] = []

    def _wake(self) -> None:
        if self._session:
            self._ping_due = True
            self._session.wake()

    async def _answer(self, send: Send) -> None:
        try:
            async with self._interruptible():
                outcome = await self._prepare()
            match outcome:
                case ReplyWriter() as writer:
                    await self._run(writer, send)
                case KeepLoaded(model, keep_alive, reply):
                    self._service.registry.set_keep_alive(model, keep_alive)
                    await self._send_json(send, [reply])
                case Pull(model, stream):
                    await self._pull(model, stream, send)
                case bytes(reply):
                    await self._send_json(send, [reply])
        finally:
            self._release()

    async def _run(self, writer: ReplyWriter, send: Send) -> None:
        self._entry.model, writer.load_seconds = writer.name, self._load_seconds
        self._service.registry.set_keep_alive(writer.model.name, writer.keep_alive)
        if isinstance(writer, StreamWriter) and writer.stream:
            return await self._stream(writer, send)
        async with self._running(writer) as session:
            while not writer.done:
                writer.absorb(await self._outputs(session))
        await self._send_json(send, await _in_parts(writer.reply_text()))

    async def _prepare(self) -> Outcome:
        """Also leases the model that the outcome needs. After a load it prepares the body again."""
        service, body, self._body = self._service, self._body, b""
        service.check_open()
        with service.unread.reserve(self._key, len(body) + _BYTES_PER_REQUEST):
            while True:
                try:
                    outcome = await self._with_any_new_model(body)
                except NotLoaded as wanted:
                    await self._use(str(wanted))
                    continue
                if isinstance(outcome, ReplyWriter):
                    loaded = await self._use(outcome.model.name)
                    if loaded.inputs.model is not outcome.model:  # it has been loaded again
                        continue
                    await self._check_grammar(outcome, loaded)
                elif isinstance(outcome, KeepLoaded) and outcome.keep_alive != 0:
                    await self._use(outcome.model)
                return outcome

    async def _check_grammar(self, writer: ReplyWriter, loaded: LoadedModel) -> None:
        """So that a bad one is refused before the reply begins."""
        first = writer.requests[0]  # all of them have its grammar
        if isinstance(first, GenerationRequest) and first.grammar:
            await self._service.registry.indexer.require(loaded.runner.guides)
            await self._service.preparation.check_grammar(loaded.inputs, first)

    async def _with_any_new_model(self, body: bytes) -> Outcome:
        """The body may name one that has been downloaded since the server last looked."""
        service, route = self._service, self._route
        prepare = partial(service.preparation.run, route, body, service.clients[self._key])
        if not route.lists:
            try:
                return await prepare(service.registry.running())
            except ApiError as error:
                if error.code != "model_not_found" or not service.settings.on_demand:
                    raise
        await service.look_for_models()
        return await prepare(service.registry.running())

    async def _use(self, model: str) -> LoadedModel:
        if not self._lease or self._lease.served.name != model:
            self._release()
            self._lease, began = self._service.registry.lease(model), clock()
            if error := await self._lease.granted:
                raise error
            self._load_seconds += clock() - began
        assert self._lease.served.loaded
        return self._lease.served.loaded

    def _release(self) -> None:
        if self._lease:
            self._service.registry.release(self._lease)
        self._lease = None

    async def _pull(self, model: str, stream: bool, send: Send) -> None:
        puller = self._service.puller
        puller.check(model)
        if stream:
            await start(send, {"content-type": ollama.CONTENT_TYPE, **_STREAM_HEADERS})
        last = PULLED
        try:
            async with self._interruptible(), aclosing(puller.progress(model)) as progress:
                async for news in progress:
                    if stream:
                        await self._write(send, [ollama.line(news).encode()])
        except Exception as error:
            if not stream:
                raise
            self._entry.fail(failure := ApiError.of(error))
            last = {"error": str(failure)}
        if stream:
            await self._write(send, [ollama.line(last).encode()], last=True)
        else:
            await self._send_json(send, [ollama.line(last).encode()])

    async def _stream(self, writer: StreamWriter, send: Send) -> None:
        try:
            async with self._service.registry.indexer.streaming(), self._running(writer) as session:
                await start(send, {"content-type": writer.content_type, **_STREAM_HEADERS})
                await self._write(send, [frame.encode() for frame in writer.opening()])
                while not writer.done:
                    await self._send_outputs(writer, await self._outputs(session), send)
            ending = await _in_parts(writer.closing())
        except Exception as error:
            if not self._session:
                raise
            self._entry.fail(failure := ApiError.of(error))
            ending = [writer.failure(failure).encode()]
        await self._write(send, ending, last=True)

    async def _send_outputs(
        self, writer: StreamWriter, outputs: list[EngineOutput], send: Send
    ) -> None:
        """If one of them is an error, those before it are sent and then it is raised."""
        sound = list(takewhile(lambda output: not output.error, outputs))
        content = await _frames(writer, sound)
        if self._ping_due and not any(content):
            content = [writer.ping().encode()]
        if any(content):
            self._ping_due = False
            await self._write(send, content)
        writer.absorb(outputs[len(sound) :])

    @asynccontextmanager
    async def _running(self, writer: ReplyWriter) -> AsyncIterator[AsyncSession]:
        self._service.check_open()
        assert self._lease
        queue = self._lease.served.queue
        with (
            queue.reserve(self._key, writer.places(queue.capacity)),
            self._service.pixels.reserve(self._key, writer.held_bytes),
        ):
            try:
                self._session = AsyncSession(self._service.engine, writer.requests, UNREAD_CHUNKS)
                yield self._session
            except EngineError as error:  # whose message may quote another's request
                raise self._service.fault(writer.model.name) or error from None
            finally:
                if self._session:
                    await self._close(self._session, writer.model.name)
                self._release()  # so that a slow reader keeps no model loaded

    async def _outputs(self, session: AsyncSession) -> list[EngineOutput]:
        if self._error:
            raise self._error
        outputs = await session.outputs()
        self._ended += (output for output in outputs if output.last)
        return outputs

    async def _close(self, session: AsyncSession, model: str) -> None:
        """What was done for a client that left is spent all the same, so its usage is awaited."""
        try:
            session.abort()
            while session.open and not self._error:
                await self._outputs(session)
        finally:
            session.close()
            self._account(model)

    def _account(self, model: str) -> None:
        ended, entry = self._ended, self._entry
        self._service.metrics.of(model).count(ended)
        entry.prompt_tokens, entry.cached_tokens, entry.output_tokens, _ = total_usage(ended)
        if ended:
            entry.queued = min(output.timings.queued for output in ended)
            entry.first_token = min(output.timings.first_token for output in ended)


async def _frames(writer: StreamWriter, outputs: list[EngineOutput]) -> list[bytes]:
    tokens = sum(len(output.delta.token_ids) for output in outputs if output.delta)
    if writer.size(tokens) <= _INLINE:
        return ["".join(writer.frames(outputs, small=True)).encode()]
    return await _in_parts(writer.frames(outputs, small=False))


async def _in_parts(pieces: Iterator[str]) -> list[bytes]:
    """Off the event loop. If the client leaves, no further part is made."""
    loop, parts = asyncio.get_running_loop(), list[bytes]()
    while not parts or len(parts[-1]) >= _PART:
        parts.append(await loop.run_in_executor(_encoders, _next_part, pieces))
    return parts


def _next_part(pieces: Iterator[str]) -> bytes:
    part = bytearray()
    for piece in pieces:
        part += piece.encode()
        if len(part) >= _PART:
            break
    return bytes(part)
