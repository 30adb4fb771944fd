"""The vocabulary's index stops every thread, so no stream runs while it is built."""

import asyncio
import threading

from chairlift.server import indexing
from chairlift.server.indexing import Indexer


class HeldGuides:
    """Its build lasts until the test lets it go."""

    def __init__(self):
        self.builds, self.began, self.go = 0, threading.Event(), threading.Event()

    def prepare(self):
        self.builds += 1
        self.began.set()
        assert self.go.wait(60)


def test_a_grammar_waits_for_streams_and_a_new_stream_for_the_index():
    async def run():
        indexer, guides = Indexer(), HeldGuides()

        async def stream():
            async with indexer.streaming():
                return guides.go.is_set()

        async with indexer.streaming():
            grammars = asyncio.gather(indexer.require(guides), indexer.require(guides))
            assert not await asyncio.to_thread(guides.began.wait, 0.05)
        assert await asyncio.to_thread(guides.began.wait, 60)
        later = asyncio.create_task(stream())
        await asyncio.sleep(0)
        guides.go.set()
        assert await later
        await grammars
        async with indexer.streaming(), asyncio.timeout(5):
            await indexer.require(guides)
        assert guides.builds == 1

    asyncio.run(run())


def test_streams_that_never_end_do_not_starve_a_grammar(monkeypatch):
    async def run():
        indexer, guides = Indexer(), HeldGuides()
        guides.go.set()
        async with indexer.streaming(), asyncio.timeout(60):
            await indexer.require(guides)
        assert guides.builds == 1

    monkeypatch.setattr(indexing, "LONGEST_WAIT", 0.01)
    asyncio.run(run())
