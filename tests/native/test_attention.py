"""Attention at odd shapes and at its limits, however a step is cut into tasks."""

import chairlift._native as native
import numpy as np
import pytest

TOKENS, COMMON = 560, 512  # three spans, two of them whole


class Layer:
    """One attention op over a table of queries, keys and values. A token's id is its position."""

    def __init__(self, table, heads, kv_heads, window, kv, threads):
        dim, kv = table.shape[1] // (heads + 2 * kv_heads), native.KvFormat[kv]
        blocks, size = 2 * TOKENS // native.BLOCK + 2, kv_heads * native.head_block_bytes(dim, kv)
        device = native.Device(native.supported_isas()[0], threads)
        self.program = p = native.Program(device, len(table), [native.Pool(blocks, size, window)])
        qkv, out = p.buffer(table.shape[1]), p.buffer(heads * dim)
        q, k, v = (
            native.Input(qkv, column=first * dim, width=count * dim)
            for first, count in [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
        )
        layer = native.KvLayer(native.Place(0, 0), kv, kv_heads, dim, -1)
        p.lookup(native.Source.F32, table.view(np.uint8), False, 1, qkv)
        p.attention(q, (k, v), layer, dim**-0.5, [], out)
        p.keep_output_rows([out])
        p.vectors(native.Input(out))
        for slot in range(2):
            p.open(slot, native.Sampling(0, 1, 0, 0, 0, 0, 1, [], 0, -1, 0), 0, [0] * TOKENS, -1, 0)

    def step(self, *chunks):
        """Each chunk is a slot, a start and an end. The two slots share their first blocks."""
        slots, starts, ends = map(list, zip(*chunks, strict=True))
        tokens = [token for _, start, end in chunks for token in range(start, end)]
        lengths, count = np.subtract(ends, starts).tolist(), TOKENS // native.BLOCK + 1
        edits = [
            number
            for slot in slots
            for i in range(count)
            for number in (slot, 0, i, i + slot * count * (i * native.BLOCK >= COMMON))
        ]
        batch = native.Batch(tokens, lengths, starts, slots, [0] * len(slots), lengths, edits, [])
        return self.program.step(batch)[2].reshape(len(tokens), -1)


def last_row(table, heads, kv_heads, window):
    dim = table.shape[1] // (heads + 2 * kv_heads)
    by_head = table[-window:].reshape(-1, heads + 2 * kv_heads, dim)
    q, k, v = np.split(by_head.astype(float), [heads, heads + kv_heads], 1)
    k, v = (each.repeat(heads // kv_heads, 1) for each in (k, v))
    weights = np.exp(np.einsum("hd,thd->th", q[-1], k) * dim**-0.5)
    return np.einsum("th,thd->hd", weights / weights.sum(0), v).ravel()


@pytest.mark.parametrize(("kv", "tolerance"), [("float32", 1e-4), ("int16", 5e-3), ("int8", 0.05)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"),
    [(1, 1, 512, 0), (64, 1, 1, 0), (49, 1, 7, 1), (21, 3, 33, 257), (46, 2, 6, 0)],
)
def test_rows_keep_their_bits(heads, kv_heads, dim, window, kv, tolerance):
    table = np.random.default_rng(0).standard_normal((TOKENS, (heads + 2 * kv_heads) * dim), "f")
    whole = Layer(table, heads, kv_heads, window, kv, 1).step((0, 0, TOKENS))
    expected = last_row(table, heads, kv_heads, window)
    np.testing.assert_allclose(whole[-1], expected, rtol=0, atol=tolerance)

    layer = Layer(table, heads, kv_heads, window, kv, 7)
    for chunks in [
        [(0, 0, 255)],
        [(0, 255, 257)],
        [(0, 257, 513), (1, 512, 515)],
        [(0, 513, 514), (1, 515, 516)],
        [(1, 516, 559), (0, 514, 515)],
        [(1, 559, 560)],
    ]:
        alone = np.concatenate([whole[start:end] for _, start, end in chunks])
        assert (layer.step(*chunks) == alone).all()
