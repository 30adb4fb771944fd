"""Indexes each model's vocabulary for grammars, at a moment when nothing streams.

llguidance holds the GIL while it builds the index, for 7 microseconds a token, and that stops
every stream. Building it during the load would delay every start, though many need no grammar.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakKeyDictionary

from chairlift.engine.guides import GuideMaker

LONGEST_WAIT = 10.0  # seconds, since a busy server may never be without a stream


class Indexer:
    """Used from the event loop only."""

    def __init__(self) -> None:
        self._builds = WeakKeyDictionary[GuideMaker, asyncio.Task[None]]()
        self._streams = 0
        self._no_streams = asyncio.Event()

    def start(self, guides: GuideMaker) -> None:
        """Builds the index now, unless that has been done."""
        if guides not in self._builds:
            self._builds[guides] = asyncio.create_task(asyncio.to_thread(guides.prepare))

    async def require(self, guides: GuideMaker) -> None:
        """For a request with a grammar. If there is no index yet, running streams end first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_WAIT):
                while self._streams and guides not in self._builds:
                    await self._no_streams.wait()
        self.start(guides)
        if not self._builds[guides].done():
            await asyncio.wait([self._builds[guides]])

    @asynccontextmanager
    async def streaming(self) -> AsyncIterator[None]:
        """A stream starts after any build that is under way."""
        while builds := [build for build in self._builds.values() if not build.done()]:
            await asyncio.wait(builds)
        self._streams += 1
        self._no_streams.clear()
        try:
            yield
        finally:
            self._streams -= 1
            if not self._streams:
                self._no_streams.set()
