"""Threads for the work that is too long for the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Event
from typing import TypeVar

from chairlift.cancellation import run_until

T = TypeVar("T")

_THREADS = 1024  # made only when needed
_THREADS_PER_LANE = 4
_TURN_SECONDS, _SECONDS_PER_BYTE = 0.02, 1e-6


@dataclass
class _Lane:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    threads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_THREADS_PER_LANE))


class Workers:
    """Work waits only for that of the same kind and of about the same size.

    It runs one at a time, since each further thread would take the GIL from the engine too.
    Work that is slow for its size, such as a hard grammar, goes on beside what follows.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="chairlift-worker")
        self._lanes: dict[tuple[Hashable, int], _Lane] = defaultdict(_Lane)

    async def run(self, kind: Hashable, size: int, work: Callable[[], T]) -> T:
        """`size` is in bytes. Cancelling drops the work, or stops it where it next asks."""
        lane, cancelled = self._lanes[kind, size.bit_length() // 3], Event()

        def ended(future: asyncio.Future[T]) -> None:
            lane.threads.release()
            future.exception()  # or one that nobody waits for would be logged

        try:
            async with lane.turn:
                await lane.threads.acquire()
                loop = asyncio.get_running_loop()
                future = loop.run_in_executor(self._pool, run_until, cancelled, work)
                future.add_done_callback(ended)
                await asyncio.wait([future], timeout=_TURN_SECONDS + size * _SECONDS_PER_BYTE)
            if not future.done():
                await asyncio.wait([future])
            return future.result()
        finally:
            cancelled.set()
