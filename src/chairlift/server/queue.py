"""Room for requests, shared among keys."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from chairlift.protocol.errors import ApiError


class Queue:
    """A key may use all the room that is free, and has its own share even when none is.

    Nobody is thrown out to honour a share, so it holds at most twice its capacity.
    """

    def __init__(self, capacity: int, weights: Mapping[str, float]) -> None:
        self.capacity = capacity
        total = sum(weights.values())
        self._shares = {key: max(int(capacity * w / total), 1) for key, w in weights.items()}
        self._held = Counter[str]()

    @contextmanager
    def reserve(self, key: str, places: int) -> Iterator[None]:
        """Holds room, or refuses at once."""
        if places > self.capacity:
            raise ApiError(400, f"{places} choices are more than the queue holds ({self.capacity})")
        within_share = not places or self._held[key] + places <= self._shares[key]
        if not within_share and self._held.total() + places > self.capacity:
            raise ApiError(429, "the queue is full: try again shortly", code="queue_full")
        self._held[key] += places
        try:
            yield
        finally:
            self._held[key] -= places
