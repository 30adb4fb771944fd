"""From a body's bytes to the writer of its reply, by way of a worker process."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from chairlift.checkpoint.downloads import LocalModel
from chairlift.files.json import parse_json, to_json
from chairlift.inputs.description import ModelOutline
from chairlift.inputs.processor import InputProcessor
from chairlift.memo import for_client
from chairlift.messages import GenerationRequest
from chairlift.protocol.api import prepare
from chairlift.protocol.errors import ApiError
from chairlift.protocol.history import History, Store
from chairlift.protocol.models import Models
from chairlift.protocol.route import Context, KeepLoaded, Pull, Route, Running
from chairlift.protocol.writer import Prepared, ReplyWriter
from chairlift.scheduling.client import Client
from chairlift.server.settings import WORKER_MODULE
from chairlift.text.tokenizer import Tokenizer, shared_tokenizer
from chairlift.workers.child import ask_parent
from chairlift.workers.pool import WorkerPool

MAX_WORKERS = 64
MAX_WORKERS_PER_CLIENT = 16

_TURN_SECONDS = 0.02
_COMPILERS_PER_CLIENT = 2  # threads of the server, which take cores from the engine

T = TypeVar("T")
Outcome = ReplyWriter | KeepLoaded | Pull | bytes  # the last is a whole reply


class _Share:
    """One client's."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.workers = asyncio.Semaphore(MAX_WORKERS_PER_CLIENT)
        self.compilers = asyncio.Semaphore(_COMPILERS_PER_CLIENT)


class Preparation:
    """A client's bodies take turns, so one worker serves any number of ordinary requests.

    A body that outlasts its turn goes on beside the next, which then gets another worker.
    """

    def __init__(self, store: Store, workers: WorkerPool[Models] | None = None) -> None:
        """`workers` are a pool that was made earlier, to have its imports done by now."""
        self._store = store
        self._pool = workers or WorkerPool[Models](WORKER_MODULE)
        self._threads = ThreadPoolExecutor(MAX_WORKERS, "chairlift-preparation")
        self._shares: dict[str, _Share] = defaultdict(_Share)

    def start(self, models: Models) -> None:
        self._pool.start(models)

    @property
    def models(self) -> Models:
        return self._pool.state

    def change(self, function: Callable[..., Models], *arguments: Any) -> None:
        """The models become `function(models, *arguments)`, for the workers too. It waits."""
        self._pool.change(function, *arguments)

    def make_tokenizer(self, model: str, *source: Any) -> Tokenizer:
        """It is the longest part of a load, so the workers' copy is made beside ours."""
        self.change(Models.with_tokenizer, model, *source)
        return shared_tokenizer(*source)

    def read_outline(self, local: LocalModel, chat_template: str | None) -> ModelOutline:
        return self._pool.run(_read_outline, local, chat_template)

    async def run(
        self, route: Route, body: bytes, client: Client, running: Sequence[Running]
    ) -> Outcome:
        """It raises NotLoaded if the body needs that. Cancelling kills the worker."""
        share, abandoned = self._shares[client.name], threading.Event()
        work = partial(self._on_a_thread, route, body, client, running, abandoned)

        try:
            async with share.turn:
                future = await self._start(work, share.workers)
                await asyncio.wait([future], timeout=_TURN_SECONDS)
            return await asyncio.shield(future)
        finally:
            abandoned.set()

    async def check_grammar(self, inputs: InputProcessor, request: GenerationRequest) -> None:
        """Compiles it here, since a compiled grammar cannot come from a worker."""
        share = self._shares[request.client.name]
        await asyncio.shield(await self._start(partial(inputs.check, request), share.compilers))

    def close(self) -> None:
        self._pool.close()

    async def _start(self, work: Callable[[], T], permits: asyncio.Semaphore) -> asyncio.Future[T]:
        """On a thread, which holds a permit until it ends, even if nobody waits for it."""

        def ended(future: asyncio.Future[T]) -> None:
            permits.release()
            future.exception()  # or one that nobody waits for would be logged

        await permits.acquire()
        try:
            future = asyncio.get_running_loop().run_in_executor(self._threads, work)
        except RuntimeError:  # no thread can start
            permits.release()
            raise
        future.add_done_callback(ended)
        return future

    def _on_a_thread(
        self,
        route: Route,
        body: bytes,
        client: Client,
        running: Sequence[Running],
        abandoned: threading.Event,
    ) -> Outcome:
        prepared = self._pool.run(
            _in_a_worker, route, body, client, running, answer=self._use_store, abandoned=abandoned
        )
        if not isinstance(prepared, Prepared):
            return prepared
        return prepared.writer(Context(self.models, client, History(self._store, client.name)))

    def _use_store(self, method: str, *arguments: str) -> str | None:
        return getattr(self._store, method)(*arguments)


class _ParentsStore:
    def put(self, owner: str, name: str, text: str) -> None:
        ask_parent("put", owner, name, text)

    def get(self, owner: str, name: str) -> str | None:
        return ask_parent("get", owner, name)

    def delete(self, owner: str, name: str) -> None:
        ask_parent("delete", owner, name)


def _read_outline(models: Models, local: LocalModel, chat_template: str | None) -> ModelOutline:
    from chairlift.loading.outlining import read_outline  # which most servers never need

    return read_outline(local, chat_template)


def _in_a_worker(
    models: Models, route: Route, body: bytes, client: Client, running: Sequence[Running]
) -> Any:
    try:
        given = parse_json(body)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    context = Context(models, client, History(_ParentsStore(), client.name), running)
    prepared = for_client(client.salt, partial(prepare, route, context, given))
    if isinstance(prepared, Prepared | KeepLoaded | Pull):
        return prepared
    return to_json(prepared).encode()
