"""The decoder. It knows tokens, positions and a cache, and nothing of requests.

B is the batch, L the new positions, S all positions, H the heads and D a head's dimensions.
"""

from functools import cache

import numpy as np

from chairlift.backends.reference.cache import Array, BatchingKvCache
from chairlift.models.model import Model
from chairlift.models.rope import Rope
from chairlift.models.tensors import Tensor
from chairlift.models.weights import LayerWeights, Projection


def rotate(x: Array, offsets: Array, rope: Rope) -> Array:
    """RoPE on `B, H, L, D`. Each batch element starts at a position of its own."""
    positions = (offsets[:, None] + np.arange(x.shape[2])).astype(np.float32)
    angles = positions[:, None, :, None] * np.array(rope.frequencies, np.float32)
    cos, sin = np.cos(angles) * rope.amplitude, np.sin(angles) * rope.amplitude
    pairs = len(rope.frequencies)
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def attend(queries: Array, keys: Array, values: Array, mask: Array, scale: float) -> Array:
    """Several query heads share each KV head. A row that is all masked gives zeros, not NaN."""
    batch, _, length, dims = queries.shape
    grouped = queries.reshape(batch, keys.shape[1], -1, length, dims)
    scores = grouped @ keys[:, :, None].swapaxes(-1, -2) * scale + mask[:, :, None]
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e30))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    return (weights @ values[:, :, None]).reshape(queries.shape)


def narrow(mask: Array, window: int) -> Array:
    """Hides all but each query's last `window` positions. Right alignment lines them up."""
    length, sources = mask.shape[-2:]
    behind = np.arange(sources - length, sources)[:, None] - np.arange(sources)
    return np.where(behind < window, mask, np.float32(-np.inf))


def activate(x: Array, name: str) -> Array:
    """SiLU, or GELU in its tanh form. Both are x times a smooth step."""
    inner = x / 2 if name == "silu" else (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)
    return x * (1 + np.tanh(inner)) / 2


class Decoder:
    def __init__(self, model: Model, max_model_len: int) -> None:
        self._spec, self._weights = model.spec, model.weights
        self._ropes = [kind.rope and kind.rope.build(max_model_len) for kind in model.spec.layers]
        self._matrix = cache(Tensor.read)

    def forward(self, tokens: Array, offsets: Array, caches: list[BatchingKvCache]) -> Array:
        """From `B, L` token ids, with one cache for each layer, to `B, L, hidden` states."""
        x = self._matrix(self._weights.embedding)[tokens] * self._spec.embedding_scale
        for index, layer in enumerate(self._weights.layers):
            heard = self._attention(self._norm(x, layer.attention_norm), offsets, index, caches)
            x = x + self._norm(heard, layer.attention_out_norm)
            x = x + self._norm(self._mlp(self._norm(x, layer.mlp_norm), layer), layer.mlp_out_norm)
        return self._norm(x, self._weights.norm)

    def logits(self, states: Array) -> Array:
        return states @ self._matrix(self._weights.head).T

    def _attention(
        self, x: Array, offsets: Array, index: int, caches: list[BatchingKvCache]
    ) -> Array:
        layer, (batch, length, _) = self._weights.layers[index], x.shape

        def heads(projection: Projection) -> Array:
            split = self._project(x, projection).reshape(batch, length, -1, self._spec.head_dim)
            return split.swapaxes(1, 2)

        queries = self._norm(heads(layer.query), layer.query_norm)
        keys = self._norm(heads(layer.key), layer.key_norm)
        if rope := self._ropes[index]:
            queries, keys = rotate(queries, offsets, rope), rotate(keys, offsets, rope)
        keys, values, mask = caches[index].update_and_fetch(keys, heads(layer.value), length)
        if window := self._spec.layers[index].window:
            mask = narrow(mask, window)
        mixed = attend(queries, keys, values, mask, self._spec.attention_scale)
        return self._project(mixed.swapaxes(1, 2).reshape(batch, length, -1), layer.attention_out)

    def _mlp(self, x: Array, layer: LayerWeights) -> Array:
        gate = activate(self._project(x, layer.gate), self._spec.activation)
        return self._project(gate * self._project(x, layer.up), layer.down)

    def _project(self, x: Array, projection: Projection) -> Array:
        rows = x.reshape(-1, x.shape[-1]) @ self._matrix(projection.weight).T
        rows = rows if projection.bias is None else rows + projection.bias
        return rows.reshape(*x.shape[:-1], -1)

    def _norm(self, x: Array, gain: Array | None) -> Array:
        """RMS norm, in the families that have one at this place."""
        if gain is None:
            return x
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + self._spec.epsilon) * gain
