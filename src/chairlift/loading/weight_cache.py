"""What one start leaves for the next: a model's packed weights, and its learned costs."""

import json
import logging
import os
import threading
from contextlib import ExitStack, suppress
from functools import cached_property

from chairlift.backends.base import Footprint
from chairlift.backends.native.precision import SUB_BYTE
from chairlift.errors import EngineError
from chairlift.files.store import Damaged, DiskStore, Mapped, entry_name
from chairlift.loading.cache_keys import CacheKeys
from chairlift.models.model import Model
from chairlift.scheduling.cost import CostModel, Costs
from chairlift.scheduling.shape import Structure

log = logging.getLogger("chairlift")

# Bytes a second. A start that holds its lock for longer is taken to hang.
_SLOWEST_PACKING, _SLOWEST_FEEDBACK = 20e6, 1e6
_QUIET_SECONDS = 3
_KNOWN_STD = 0.3  # of the logarithm of a stored cost


class WeightCache:
    """With no store, it finds nothing and keeps nothing."""

    def __init__(self, store: DiskStore | None, model: Model, footprint: Footprint) -> None:
        self._store, self.model, self.footprint = store, model, footprint
        self._about = f"{model.name}, {footprint.weights}, {footprint.isa}"
        self._lock = ExitStack()
        self._writer: threading.Thread | None = None
        self.mapped_weights: Mapped | None = None

    @cached_property
    def keys(self) -> CacheKeys:
        return CacheKeys(self.model, self.footprint)

    @property
    def has_weights(self) -> bool:
        if not self._store:
            return False
        return os.access(self._store.folder / entry_name("weights", self.keys.weights), os.R_OK)

    def weights(self) -> memoryview | None:
        """The packed weights, after waiting for any other start that is packing them.

        None means that this start has to pack them. Others then wait until it has kept them.
        """
        if not self._store:
            return None
        name = entry_name("weights", self.keys.weights)
        if (packed := self._mapped(name)) is None:
            self._take_lock(self._store, name)
            if (packed := self._mapped(name)) is not None:
                self._lock.close()
        self.mapped_weights = packed
        return packed.contents if packed else None

    def check_weights(self) -> None:
        """Mapped weights change with their file, and no answer may come from changed ones."""
        if mapped := self.mapped_weights:
            try:
                mapped.check()
            except Damaged:
                raise EngineError(
                    f"{mapped.path} was changed while in use. The next start makes it again"
                ) from None

    def keep_weights(self, packed: memoryview) -> None:
        """Writes them on a thread, straight from the backend's memory, while steps run."""

        def write(store: DiskStore) -> None:
            with self._lock:
                if self.keys.current:
                    store.write(entry_name("weights", self.keys.weights), packed, self._about)

        if self._store:
            self._writer = threading.Thread(target=write, args=[self._store], daemon=False)
            self._writer.start()

    def costs(self, structure: Structure) -> CostModel | None:
        if not self._store:
            return None
        if (stored := self._mapped(entry_name("costs", self.keys.costs))) is None:
            return None
        learned = json.loads(bytes(stored.contents))
        structure = structure._replace(spread=learned["spread"])
        return CostModel(Costs(**learned["costs"]), structure, _KNOWN_STD)

    def keep_costs(self, cost: CostModel) -> None:
        if self._store:
            learned = {"costs": cost.costs._asdict(), "spread": cost.empty.structure.spread}
            name, text = entry_name("costs", self.keys.costs), json.dumps(learned)
            self._store.write(name, memoryview(text.encode()), self._about)

    def close(self) -> None:
        if self._writer:
            self._writer.join()
        self._lock.close()
        self.mapped_weights = None

    def _mapped(self, name: str) -> Mapped | None:
        assert self._store
        try:
            return self._store.map(name)
        except (FileNotFoundError, Damaged):
            return None
        except OSError as error:
            self._store.warn(error)
            return None

    def _take_lock(self, store: DiskStore, name: str) -> None:
        """The lock only saves work, so a start goes on if it cannot get it."""
        from filelock import FileLock

        slowest = _SLOWEST_FEEDBACK if self.footprint.weights in SUB_BYTE else _SLOWEST_PACKING
        patience = 10 + self.footprint.weight_bytes / slowest
        with suppress(OSError, NotImplementedError):
            store.create()
            lock = FileLock(store.folder / f"{name}.lock", patience, thread_local=False)
            try:
                self._lock.enter_context(lock.acquire(_QUIET_SECONDS))
            except TimeoutError:
                log.info(
                    "%s: waiting for another start, which is packing the weights", self.model.name
                )
                self._lock.enter_context(lock)
