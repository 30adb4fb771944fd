import numpy as np
import pytest

from chairlift import BatchingKvCache, KvCache
from chairlift.backends.reference.cache import causal_mask
from chairlift.backends.reference.interpreter import attend

X = -np.inf


def holding(length):
    cache = KvCache()
    cache.update_and_fetch(*[np.ones((1, length, 2), np.float32)] * 2)
    return cache


def test_the_mask_allows_fewer_queries_than_sources():
    assert causal_mask(2, 4).tolist() == [[0, 0, 0, X], [0, 0, 0, 0]]


def test_requests_are_right_aligned_and_an_empty_slot_is_harmless():
    batch = BatchingKvCache(3)
    batch.add_request(holding(2), 0)
    batch.add_request(KvCache(), 2)
    new = np.full((3, 1, 2, 2), 5, np.float32)
    keys, values, mask = batch.update_and_fetch(new, 2 * new, 2)
    assert keys[:, 0, :, 0].tolist() == [[1, 1, 5, 5], [0, 0, 0, 0], [0, 0, 5, 5]]
    assert values[2, 0, :, 0].tolist() == [0, 0, 10, 10]
    assert mask.shape == (3, 1, 2, 4)
    assert mask[:, 0].tolist() == [
        [[0, 0, 0, X], [0, 0, 0, 0]],
        [[X] * 4] * 2,
        [[X, X, 0, X], [X, X, 0, 0]],
    ]
    assert np.isfinite(attend(new, keys, values, mask, 1.0)).all()


def test_misuse():
    batch = BatchingKvCache(2, max_seq_len=3)
    batch.add_request(cache := holding(3), 0)
    new = np.zeros((2, 1, 1, 2), np.float32)
    for call in (
        lambda: batch.add_request(KvCache(), 2),
        lambda: batch.add_request(KvCache(), -1),
        lambda: batch.add_request(KvCache(), 0),
        lambda: batch.remove_request(1),
        lambda: batch.update_and_fetch(new, new, 1),
    ):
        with pytest.raises(ValueError):
            call()
    assert len(cache) == 3
