"""Keeps a backend's blocks on disk, one to a file, with a thread to read them and one to write."""

import hashlib
import os
import threading
import time
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue

from chairlift.backends.base import Backend
from chairlift.backends.swap import HostBackend
from chairlift.files.store import Damaged, DiskStore, entry_name
from chairlift.scheduling.batch import Batch, Keyed, Outcome, Read

_QUEUED_BYTES = 2**28  # of copies that wait for the disk; a block past these is not saved
_IDLE_WAIT = 0.02  # seconds for which a step with nothing to compute waits for a read
RESCAN = 2.0  # seconds between looks at what has been removed, and what others have saved


class StoredKeys:
    """The keys of one group's stored blocks. Asking costs no I/O."""

    def __init__(self, owner: "PrefixBackend", identity: bytes) -> None:
        self._owner = owner
        self._identity = identity

    def name(self, key: bytes) -> str:
        return entry_name("prefix", hashlib.sha256(self._identity + key).digest())

    def __contains__(self, key: object) -> bool:
        return isinstance(key, bytes) and self.name(key) in self._owner.readable


class PrefixBackend(Backend):
    """Wraps a backend. `identity` covers all that a block's bytes depend on, but for its tokens."""

    def __init__(self, backend: HostBackend, store: DiskStore, identity: bytes) -> None:
        self.stored = [StoredKeys(self, identity + bytes([g])) for g in range(len(backend.pools))]
        self._backend, self._pools = backend, backend.pools
        self._store = store
        self._unreadable: set[str] = set()  # on a read-only disk they stay, and must not be retried
        self._rescan()
        self._copies: dict[str, bytes] = {}  # each until it is written
        self._writes: SimpleQueue[str | None] = SimpleQueue()
        self._reads: SimpleQueue[Read | None] = SimpleQueue()
        self._ended: deque[tuple[Read, float | None]] = deque()
        self._wanted: set[Read] = set()
        self._changed = threading.Condition()  # guards `_filling`, and signals `_ended`
        self._filling: Read | None = None
        self._threads = [
            threading.Thread(target=work, name="chairlift-prefixes", daemon=True)
            for work in (self._read_all, self._write_all)
        ]
        for thread in self._threads:
            thread.start()

    def advance(self, batch: Batch, seconds: float) -> Outcome | None:
        self._cancel(set(batch.cancelled))
        if not (outcome := self._backend.advance(batch, seconds)):
            return None
        self._copy(batch.saves)
        for read in batch.reads:
            self._wanted.add(read)
            self._reads.put(read)
        if self._wanted and not batch.tokens:
            with self._changed:
                self._changed.wait_for(lambda: self._ended, _IDLE_WAIT)
        while self._ended:
            read, took = self._ended.popleft()
            outcome.reads[read] = took
            self._wanted.discard(read)
        return outcome

    def close(self) -> None:
        """Waits until every copy is written."""
        self._cancel(set(self._wanted))
        self._reads.put(None)
        self._writes.put(None)
        for thread in self._threads:
            thread.join()
        del self._pools

    def _cancel(self, reads: set[Read]) -> None:
        """Returns once their blocks are safe to use again."""
        if reads:
            with self._changed:
                self._wanted -= reads
                self._changed.wait_for(lambda: self._filling not in reads)

    def _copy(self, saves: list[Keyed]) -> None:
        """The writer gets copies, so the pool is free to overwrite a block at once."""
        queued = sum(map(len, [*self._copies.values()])) if saves else 0
        for group, block, key in saves:
            name = self.stored[group].name(key)
            if name not in self._copies and queued < _QUEUED_BYTES:
                self._copies[name] = copy = self._pools[group][block].tobytes()
                self._writes.put(name)
                queued += len(copy)

    def _read_all(self) -> None:
        while read := self._reads.get():
            began = time.perf_counter()
            whole = all(self._fill(read, *each) for each in read.blocks)
            with self._changed:
                self._filling = None
                self._ended.append((read, time.perf_counter() - began if whole else None))
                self._changed.notify_all()

    def _fill(self, read: Read, group: int, block: int, key: bytes) -> bool:
        with self._changed:
            if read not in self._wanted:
                return False
            self._filling = read
        name = self.stored[group].name(key)
        try:
            self._store.read(name, self._pools[group][block].data)
        except OSError as error:
            if not isinstance(error, FileNotFoundError | Damaged):
                self._store.warn(error)
            self._unreadable.add(name)
            self._rescan()  # or each of many missing blocks would fail a read of its own
            return False
        return True

    def _write_all(self) -> None:
        looked, changed = time.monotonic(), 0
        while True:
            with suppress(Empty):
                if (name := self._writes.get(timeout=RESCAN)) is None:
                    return
                if self._store.write(name, memoryview(self._copies[name])):
                    self._unreadable.discard(name)
                    self.readable.add(name)
                del self._copies[name]
            if time.monotonic() >= looked + RESCAN:
                looked = time.monotonic()
                with suppress(OSError):
                    if (modified := self._store.folder.stat().st_mtime_ns) != changed:
                        changed = modified
                        self._rescan()

    def _rescan(self) -> None:
        try:
            names = os.listdir(self._store.folder)  # noqa: PTH208  (names are quicker)
        except OSError:
            names = []
        self.readable = set(names) - self._unreadable
