"""All that the scheduler knows of what layers keep. Lengths are in tokens, and sizes in bytes."""

from typing import Protocol

from chairlift.cache.keys import Keys


class Cache(Protocol):
    @property
    def capacity(self) -> int: ...

    @property
    def available(self) -> int:
        """What no sequence holds, cached or not."""

    def longest_hit(self, keys: Keys, limit: int) -> int:
        """How many leading tokens, up to `limit`, need not be computed."""

    def adopt(self, keys: Keys, computed: int, limit: int) -> int:
        """Takes what is cached beyond `computed`, and returns how many tokens then have state."""

    def shortfall(self, keys: Keys, length: int, reusable: int = 0) -> int:
        """What growing to `length` takes from `available`, after adopting up to `reusable`."""

    def grow(self, keys: Keys, length: int) -> None: ...

    def announce(self, keys: Keys, length: int) -> None:
        """The coming step computes up to here, which its later chunks may be able to use."""

    def commit(self, keys: Keys, length: int) -> None:
        """The state up to here is computed, and no guess is part of it."""

    def release(self, keys: Keys) -> None: ...

    def shared(self, keys: Keys, length: int) -> int:
        """How many of its leading tokens have state that someone else holds too."""

    def table(self, keys: Keys) -> list[int]: ...

    def edits(self, keys: Keys) -> range:
        """The places in its table that have changed since this was last asked."""
