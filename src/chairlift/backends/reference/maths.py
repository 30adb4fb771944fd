"""The ops' arithmetic, in plain NumPy.

B is the batch, L the new positions, S all positions, H the heads, D a head's dimensions and C the
channels.
"""

import math

import numpy as np

from chairlift.backends.reference.cache import Array
from chairlift.graph.rope import Rope


def rotate(x: Array, offsets: Array, rope: Rope, coordinates: Array | None = None) -> Array:
    """RoPE on `B, H, L, D`. Each batch element starts at a position of its own.

    A RoPE with axes turns by the `B, L, 3` coordinates instead, if there are any.
    """
    positions = (offsets[:, None] + np.arange(x.shape[2]))[..., None]
    if rope.axes and coordinates is not None:
        positions = coordinates[..., rope.axes]
    angles = positions[:, None].astype(np.float32) * np.array(rope.frequencies, np.float32)
    cos, sin = np.cos(angles) * rope.amplitude, np.sin(angles) * rope.amplitude
    pairs = len(rope.frequencies)
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array,
    scale: float,
    sinks: Array | None = None,
    biases: Array | None = None,
) -> Array:
    """Several query heads share each KV head. A row that is all masked gives zeros, not NaN."""
    batch, _, length, dims = queries.shape
    grouped = queries.reshape(batch, keys.shape[1], -1, length, dims)
    scores = grouped @ keys[:, :, None].swapaxes(-1, -2) * scale + mask[:, :, None]
    if biases is not None:
        by_distance = biases.reshape(keys.shape[1], -1, biases.shape[-1])
        scores = scores + by_distance[..., biases.shape[-1] // 2 + _distances(mask)]
    sink = np.float32(-np.inf) if sinks is None else sinks.reshape(keys.shape[1], -1, 1, 1)
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-1e30), sink)
    weights = np.exp(scores - peak)
    weights /= np.maximum(weights.sum(-1, keepdims=True) + np.exp(sink - peak), 1)
    return (weights @ values[:, :, None]).reshape(queries.shape)


def narrow(mask: Array, window: int) -> Array:
    """Hides the positions that are `window` or more away from a query's own."""
    return np.where(np.abs(_distances(mask)) < window, mask, np.float32(-np.inf))


def look_ahead(mask: Array, reach: Array) -> Array:
    """Also shows each query so many of the positions after its own. `reach` is `B, L`."""
    distances = _distances(mask)
    return np.where((distances > 0) & (distances <= reach[:, None, :, None]), np.float32(0), mask)


def _distances(mask: Array) -> Array:
    """Each key's position less each query's. Right alignment lines the sequences up."""
    length, sources = mask.shape[-2:]
    return np.arange(sources) - np.arange(sources - length, sources)[:, None]


def sigmoid(x: Array) -> Array:
    return (1 + np.tanh(x / 2)) / 2


def activate(x: Array, name: str) -> Array:
    """SiLU and GELU are x times a smooth step."""
    if name in ("sigmoid", "tanh"):
        return sigmoid(x) if name == "sigmoid" else np.tanh(x)
    if name == "erf_gelu":
        return x * (1 + np.vectorize(math.erf, [np.float32])(x / 2**0.5)) / 2
    return x * sigmoid(x if name == "silu" else (8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))


def gated(gate: Array, value: Array, name: str) -> Array:
    if name != "clamped":
        return activate(gate, name) * value
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (value.clip(-7, 7) + 1)


def normalise(x: Array, size: int, gain: Array | float, epsilon: float) -> Array:
    runs = x.reshape(*x.shape[:-1], -1, size)
    scaled = runs / np.sqrt(np.mean(runs * runs, -1, keepdims=True) + epsilon)
    return (scaled * gain).reshape(x.shape)


def pool(x: Array, how: str) -> Array:
    """From `B, L, C` to `B, C`."""
    if how in ("first", "last"):
        return x[:, 0 if how == "first" else -1]
    return x.mean(1) if how == "mean" else x.max(1)


def convolve(x: Array, taps: Array, state: Array) -> Array:
    """`L, C`, after the inputs in `state`, which moves on to the latest ones."""
    inputs = np.concatenate([state.reshape(-1, x.shape[1]), x])
    state[:] = inputs[len(x) :].ravel()
    return np.sum([inputs[i : i + len(x)] * tap for i, tap in enumerate(taps[:, 0].T)], 0)


def delta_rule(q: Array, k: Array, v: Array, keep: Array, beta: Array, state: Array) -> Array:
    """`L, H, D` and gates of `L, H`, one token at a time. `state` moves on."""
    q, k = (x / np.sqrt(np.sum(x * x, -1, keepdims=True) + 1e-6) for x in (q, k))
    memory, results = state.reshape(*k.shape[1:], -1), np.empty_like(v)
    for t in range(len(v)):
        memory *= keep[t, :, None, None]
        change = beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ memory)
        memory += k[t, :, :, None] * change
        results[t] = (q[t, :, None] @ memory)[:, 0] / q.shape[-1] ** 0.5
    return results
