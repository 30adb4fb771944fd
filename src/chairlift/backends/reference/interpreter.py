"""Runs a graph op by op, unfused. It knows tokens, positions and a cache, and nothing of requests.

B is the batch, L the new positions, S all positions, H the heads and D a head's dimensions.
"""

from functools import cache

import numpy as np

from chairlift.backends.reference.cache import Array, BatchingKvCache
from chairlift.checkpoint.tensor import Tensor
from chairlift.graph import ops
from chairlift.graph.graph import Graph
from chairlift.graph.rope import Rope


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


def normalise(x: Array, gain: Array, epsilon: float) -> Array:
    runs = x.reshape(*x.shape[:-1], -1, len(gain))
    return (runs / np.sqrt(np.mean(runs * runs, -1, keepdims=True) + epsilon) * gain).reshape(
        x.shape
    )


def route(scores: Array, top_k: int, renormalise: bool) -> Array:
    """Every expert's weight for every token: zero, except for the top k."""
    ranks = np.argsort(np.argsort(-scores, -1, kind="stable"), -1)
    chances = np.exp(scores - scores.max(-1, keepdims=True))
    weights = np.where(ranks < top_k, chances, 0)
    return weights / (weights if renormalise else chances).sum(-1, keepdims=True)


class Interpreter:
    def __init__(self, graph: Graph, max_model_len: int) -> None:
        self._graph = graph
        self._layers = {op: index for index, op in enumerate(graph.each(ops.Attention))}
        self._ropes = {op: op.rope.build(max_model_len) for op in self._layers if op.rope}
        self._last_reader = {source: op for op in graph.ops for source in op.inputs}
        self._read = cache(Tensor.read)
        self.layers = len(self._layers)

    def forward(self, tokens: Array, offsets: Array, caches: list[BatchingKvCache]) -> Array:
        """From `B, L` token ids, with one cache for each layer, to `B, L, hidden` states."""
        results: dict[ops.Op, Array] = {}
        for op in self._graph.ops[:-1]:
            inputs = [results[source] for source in op.inputs]
            if isinstance(op, ops.Embed):
                results[op] = self._read(op.table)[tokens] * op.scale
            elif isinstance(op, ops.Attention):
                results[op] = self._attention(op, inputs, offsets, caches[self._layers[op]])
            else:
                results[op] = self._stateless(op, *inputs)
            results = {made: x for made, x in results.items() if self._last_reader[made] is not op}
        return results[self._graph.output.x]

    def logits(self, states: Array) -> Array:
        return self._project(states, self._graph.output.table) * self._graph.output.scale

    def _stateless(self, op: ops.Op, x: Array, *others: Array) -> Array:
        match op:
            case ops.Norm(_, gain, epsilon, offset):
                return normalise(x, self._read(gain) + offset, epsilon)
            case ops.Linear(_, weight, bias):
                return self._project(x, weight) + (self._read(bias) if bias else 0)
            case ops.Activate(_, kind):
                return activate(x, kind)
            case ops.Scale(_, factor):
                return x * factor
            case ops.Multiply():
                return x * others[0]
            case ops.Add():
                return x + others[0]
            case ops.Route(_, router, top_k, renormalise):
                return route(x @ router.read().T, top_k, renormalise)
            case ops.Experts():
                return self._experts(op, x, others[0])
        raise NotImplementedError(type(op).__name__)

    def _attention(
        self, op: ops.Attention, qkv: list[Array], offsets: Array, cache: BatchingKvCache
    ) -> Array:
        batch, length, _ = qkv[0].shape
        queries, keys, values = (
            x.reshape(batch, length, -1, op.head_dim).swapaxes(1, 2) for x in qkv
        )
        if rope := self._ropes.get(op):
            queries, keys = rotate(queries, offsets, rope), rotate(keys, offsets, rope)
        keys, values, mask = cache.update_and_fetch(keys, values, length)
        if op.window:
            mask = narrow(mask, op.window)
        attended = attend(queries, keys, values, mask, op.scale)
        return attended.swapaxes(1, 2).reshape(batch, length, -1)

    def _experts(self, op: ops.Experts, x: Array, weights: Array) -> Array:
        total = np.zeros_like(x)
        for expert, (gate, up, down) in enumerate(zip(op.gate, op.up, op.down, strict=True)):
            if len(rows := x[chosen := weights[..., expert] != 0]):
                inner = activate(self._project(rows, gate), op.activation) * self._project(rows, up)
                total[chosen] += self._project(inner, down) * weights[chosen][:, expert, None]
        return total

    def _project(self, x: Array, weight: Tensor) -> Array:
        rows = x.reshape(-1, x.shape[-1]) @ self._read(weight).T
        return rows.reshape(*x.shape[:-1], len(weight))
