"""From a body's bytes to the writer of its reply, by way of a worker process."""

import asyncio
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from chairlift.errors import ChairliftError
from chairlift.files.json import parse_json, to_json
from chairlift.memo import for_client
from chairlift.messages import GenerationRequest
from chairlift.protocol import chat
from chairlift.protocol.api import prepare, prepare_row
from chairlift.protocol.errors import ApiError
from chairlift.protocol.history import History, Store
from chairlift.protocol.models import Models
from chairlift.protocol.route import Context, Route
from chairlift.protocol.schemas import HELLO
from chairlift.protocol.writer import Prepared, ReplyWriter
from chairlift.scheduling.client import Client
from chairlift.workers.child import ask_parent
from chairlift.workers.pool import WorkerPool

MAX_WORKERS = 64
MAX_WORKERS_PER_CLIENT = 16

_TURN_SECONDS = 0.02
_COMPILERS_PER_CLIENT = 2  # threads of the server, which take cores from the engine


class _Share:
    """One client's."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.workers = asyncio.Semaphore(MAX_WORKERS_PER_CLIENT)
        self.compilers = threading.Semaphore(_COMPILERS_PER_CLIENT)


class Preparation:
    """A client's bodies take turns, so one worker serves any number of ordinary requests.

    A body that outlasts its turn goes on beside the next, which then gets another worker.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pool = WorkerPool[Models](__name__)
        self._threads = ThreadPoolExecutor(MAX_WORKERS, "chairlift-preparation")
        self._shares: dict[str, _Share] = defaultdict(_Share)

    def start(self, models: Models) -> None:
        self._models = models
        self._pool.start(models)
        with suppress(ChairliftError):  # as where no model chats
            self._pool.run(_warm_up)

    async def run(self, route: Route, body: bytes, client: Client) -> ReplyWriter | bytes:
        """Or the whole reply, from a route that needs no engine. Cancelling kills the worker."""
        share, abandoned = self._shares[client.name], threading.Event()
        work = partial(self._on_a_thread, route, body, client, abandoned)

        def ended(future: asyncio.Future[Any]) -> None:
            share.workers.release()
            future.exception()  # or one that nobody waits for would be logged

        try:
            async with share.turn:
                await share.workers.acquire()
                future = asyncio.get_running_loop().run_in_executor(self._threads, work)
                future.add_done_callback(ended)
                await asyncio.wait([future], timeout=_TURN_SECONDS)
            return await asyncio.shield(future)
        finally:
            abandoned.set()

    def close(self) -> None:
        self._pool.close()

    def _on_a_thread(
        self, route: Route, body: bytes, client: Client, abandoned: threading.Event
    ) -> ReplyWriter | bytes:
        prepared = self._pool.run(
            _in_a_worker, route, body, client, answer=self._use_store, abandoned=abandoned
        )
        if isinstance(prepared, bytes):
            return prepared
        first = prepared.requests[0]  # all of them have its grammar
        if isinstance(first, GenerationRequest) and first.grammar:
            # Compiled, it could not come from a worker. A bad one is refused before a reply begins.
            with self._shares[client.name].compilers:
                if not abandoned.is_set():
                    self._models.resolve(prepared.name).inputs.check(first)
        return prepared.writer(Context(self._models, client, History(self._store, client.name)))

    def _use_store(self, method: str, *arguments: str) -> str | None:
        return getattr(self._store, method)(*arguments)


class _ParentsStore:
    def put(self, owner: str, name: str, text: str) -> None:
        ask_parent("put", owner, name, text)

    def get(self, owner: str, name: str) -> str | None:
        return ask_parent("get", owner, name)

    def delete(self, owner: str, name: str) -> None:
        ask_parent("delete", owner, name)


def _warm_up(models: Models) -> None:
    """So that the first request is as quick as the rest."""
    prepare_row(models, (chat.PATH, {"messages": HELLO}))


def _in_a_worker(models: Models, route: Route, body: bytes, client: Client) -> Prepared | bytes:
    try:
        given = parse_json(body)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    context = Context(models, client, History(_ParentsStore(), client.name))
    prepared = for_client(client.salt, partial(prepare, route, context, given))
    return prepared if isinstance(prepared, Prepared) else to_json(prepared).encode()
