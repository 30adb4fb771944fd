"""The dense KV caches of the textbook. They copy everything at every step, which paging avoids."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def causal_mask(queries: int, sources: int) -> Array:
    """An additive `L, S` mask. The queries are the last L of the S positions."""
    visible = np.arange(sources) <= np.arange(queries)[:, None] + sources - queries
    return np.where(visible, np.float32(0), np.float32(-np.inf))


class KvCache:
    """One request's keys and values for one layer, each `H, S, D`."""

    def __init__(self) -> None:
        self._held: tuple[Array, Array] | None = None

    def __len__(self) -> int:
        return self._held[0].shape[1] if self._held else 0

    def __bool__(self) -> bool:
        return True

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Array, Array]:
        """Appends `H, L, D`, and returns all that it holds."""
        if keys.ndim != 3 or keys.shape[:2] != values.shape[:2]:
            raise ValueError(f"keys {keys.shape} and values {values.shape} must both be H, L, D")
        old_keys, old_values = self._held or (keys[:, :0], values[:, :0])
        self._held = np.concatenate([old_keys, keys], 1), np.concatenate([old_values, values], 1)
        return self._held


class BatchingKvCache:
    """One `KvCache` for each slot, presented to the model as one right-aligned batch."""

    def __init__(self, max_active_requests: int, max_seq_len: int | None = None) -> None:
        if max_active_requests < 1:
            raise ValueError(f"max_active_requests must be 1 or more, not {max_active_requests}")
        self.max_seq_len = max_seq_len
        self._slots: list[KvCache | None] = [None] * max_active_requests

    def add_request(self, cache: KvCache, slot: int) -> None:
        if self._occupant(slot) is not None:
            raise ValueError(f"slot {slot} is taken: remove its request first")
        self._slots[slot] = cache

    def remove_request(self, slot: int) -> None:
        if self._occupant(slot) is None:
            raise ValueError(f"slot {slot} is empty")
        self._slots[slot] = None

    def update_and_fetch(
        self, keys: Array, values: Array, mask_length: int
    ) -> tuple[Array, Array, Array]:
        """Appends `B, H, L, D`; returns keys and values as `B, H, S, D` and a `B, 1, L, S` mask."""
        if keys.ndim != 4 or len(keys) != len(self._slots) or keys.shape[:3] != values.shape[:3]:
            raise ValueError(f"keys and values must be B, H, L, D with B = {len(self._slots)}")
        batch, heads, new, _ = keys.shape
        active = {slot: cache for slot, cache in enumerate(self._slots) if cache is not None}
        longest = max((len(cache) + new for cache in active.values()), default=0)
        if self.max_seq_len is not None and longest > self.max_seq_len:
            raise ValueError(f"{longest} positions are more than max_seq_len, {self.max_seq_len}")

        all_keys = np.zeros((batch, heads, longest, keys.shape[3]), keys.dtype)
        all_values = np.zeros((batch, heads, longest, values.shape[3]), values.dtype)
        mask = np.full((batch, 1, mask_length, longest), -np.inf, np.float32)
        for slot, cache in active.items():
            own_keys, own_values = cache.update_and_fetch(keys[slot], values[slot])
            first = longest - len(cache)
            all_keys[slot, :, first:] = own_keys
            all_values[slot, :, first:] = own_values
            mask[slot, 0, :, first:] = causal_mask(mask_length, len(cache))
        return all_keys, all_values, mask

    def _occupant(self, slot: int) -> KvCache | None:
        if not 0 <= slot < len(self._slots):
            raise ValueError(f"slot {slot} is out of range: there are {len(self._slots)}")
        return self._slots[slot]
