"""Runs a graph op by op, unfused. It knows tokens, positions and state, and nothing of requests."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from chairlift.backends.patches import column_of
from chairlift.backends.reference.cache import Array, BatchingKvCache
from chairlift.backends.reference.maths import (
    activate,
    attend,
    convolve,
    delta_rule,
    gated,
    look_ahead,
    narrow,
    normalise,
    pool,
    rotate,
    sigmoid,
)
from chairlift.checkpoint.tensor import Tensor
from chairlift.graph import ops
from chairlift.graph.adapter import Adapter
from chairlift.graph.graph import Graph
from chairlift.graph.tower import Tower

States = Mapping[ops.Op, Array]  # for each recurrent op, `B, floats`


class PictureRows(NamedTuple):
    """What pictures make of each row. All of these begin with `B, L`."""

    coordinates: Array
    last_seen: Array  # in two-way layers, where that is past its own position
    in_tile: Array
    features: Array


class Interpreter:
    def __init__(self, graph: Graph, max_model_len: int) -> None:
        self._graph = graph
        attentions = graph.each(ops.Attention)
        self._layers = {op: i for i, op in enumerate(op for op in attentions if not op.owner)}
        self._ropes = {op: op.rope.build(max_model_len) for op in attentions if op.rope}
        self._last_reader = {source: op for op in graph.ops for source in op.inputs}
        self._owners = {op.owner for op in attentions}
        self._read = cache(lambda tensor: tensor.read())
        self.layers = len(self._layers)

    def forward(
        self,
        tokens: Array,
        offsets: Array,
        caches: list[BatchingKvCache],
        states: States | None = None,
        adapters: Sequence[Adapter | None] = (),
        boundary: int = 0,
        pictures: PictureRows | None = None,
    ) -> Array:
        """From `B, L` token ids, with one cache for each layer, to `B, L, hidden` states.

        A text's second part begins at `boundary`. Pooling leaves an L of 1.
        """
        positions = offsets[:, None].astype(int) + np.arange(tokens.shape[1])
        indices = {"token": tokens, "position": positions, "part": positions >= boundary}
        results: dict[ops.Op, Array] = {}
        fetched: dict[ops.Op, tuple[Array, Array, Array]] = {}  # keys, values and mask, to share
        for op in self._graph.ops[:-1]:
            inputs = [results[source] for source in op.inputs]
            match op:
                case ops.Embed(table, scale):
                    results[op] = self._read(table)[tokens] * scale
                case ops.Lookup(table, columns, scale, by):
                    chosen = np.minimum(indices[by], len(table) - 1).flat
                    rows = [table[index].read()[columns] for index in chosen]
                    results[op] = np.reshape(rows, (*indices[by].shape, -1)) * scale
                case ops.Attention():
                    results[op] = self._attention(op, inputs, offsets, caches, fetched, pictures)
                case ops.WithFeatures() | ops.Patches() | ops.Positions():
                    results[op] = self._features(op, pictures, *inputs)
                case ops.Pool(_, how, second_part):
                    first = min(boundary, tokens.shape[1] - 1) if second_part else 0
                    results[op] = pool(inputs[0][:, first:], how)[:, None]
                case ops.Conv() | ops.DeltaRule():
                    if not states:
                        raise ValueError("a model with recurrent layers needs their states")
                    each = zip(states[op], *inputs, strict=True)
                    results[op] = np.array([self._recurrent(op, *own) for own in each])
                case _:
                    results[op] = self._stateless(op, *inputs)
            if isinstance(op, ops.Merge):  # the rows are fewer from here on
                indices = {by: index[:, : results[op].shape[1]] for by, index in indices.items()}
            for index, adapter in enumerate(adapters):
                if adapter and (term := adapter.terms.get(op)):
                    results[op][index] += (
                        inputs[0][index] @ self._read(term.down).T @ term.read_up().T
                    )
            results = {made: x for made, x in results.items() if self._last_reader[made] is not op}
        return results[self._graph.output.x]

    def logits(self, states: Array) -> Array:
        head = self._graph.output
        assert isinstance(head, ops.Logits)
        logits = self._project(states, head.table) * head.scale
        return np.tanh(logits / head.cap) * head.cap if head.cap else logits

    def _stateless(self, op: ops.Op, x: Array, *others: Array) -> Array:
        match op:
            case ops.Norm(_, size, gain, epsilon, offset, bias):
                x = x - x.mean(-1, keepdims=True) if bias else x
                scaled = normalise(x, size, self._read(gain) + offset if gain else 1, epsilon)
                return scaled + self._optional(bias)
            case ops.Linear(_, weight, bias):
                return self._project(x, weight) + self._optional(bias)
            case ops.Activate(_, kind):
                return activate(x, kind)
            case ops.Scale(_, factor):
                return x * (self._read(factor) if isinstance(factor, Tensor) else factor)
            case ops.Multiply():
                return x * others[0]
            case ops.Add():
                return x + others[0]
            case ops.Merge(_, side, mean):
                runs = x.reshape(len(x), -1, side**2, x.shape[-1])
                return runs.mean(2) if mean else runs.reshape(len(x), -1, op.width)
            case ops.Concat():
                return np.concatenate([x, *others], -1)
            case ops.Clamp(_, low, high):
                return x.clip(self._read(low), self._read(high))
            case ops.Route():
                return self._route(op, x)
            case ops.Experts():
                return self._experts(op, x, others[0])
        raise NotImplementedError(type(op).__name__)

    def _features(self, op: ops.Op, pictures: PictureRows | None, *inputs: Array) -> Array:
        if not pictures or not pictures.in_tile.any():
            return inputs[0]
        if not isinstance(op, ops.WithFeatures):
            assert isinstance(self._graph, Tower)
            return pictures.features[..., column_of(op, self._graph) :][..., : op.width]
        own = pictures.features[..., op.part * op.width :][..., : op.width]
        return np.where(pictures.in_tile[..., None], inputs[0] + own if op.part else own, inputs[0])

    def _attention(
        self,
        op: ops.Attention,
        inputs: list[Array],
        offsets: Array,
        caches: list[BatchingKvCache],
        fetched: dict[ops.Op, tuple[Array, Array, Array]],
        pictures: PictureRows | None,
    ) -> Array:
        batch, length, _ = inputs[0].shape
        heads = [x.reshape(batch, length, -1, op.head_dim).swapaxes(1, 2) for x in inputs]
        if rope := self._ropes.get(op):
            coordinates = pictures.coordinates if pictures else None
            heads[:2] = (rotate(x, offsets, rope, coordinates) for x in heads[:2])
        if op.owner:
            keys, values, mask = fetched[op.owner]
        else:
            keys, values, mask = caches[self._layers[op]].update_and_fetch(
                heads[1], heads[2], length
            )
        if op in self._owners:
            fetched[op] = keys, values, mask
        if not op.causal:
            mask = np.zeros_like(mask)
        if op.window:
            mask = narrow(mask, op.window)
        if op.two_way and pictures:
            mask = look_ahead(mask, pictures.last_seen - offsets[:, None] - np.arange(length))
        sinks = self._read(op.sinks) if op.sinks else None
        biases = self._read(op.biases) if op.biases else None
        attended = attend(heads[0], keys, values, mask, op.scale, sinks, biases)
        return attended.swapaxes(1, 2).reshape(batch, length, -1)

    def _recurrent(
        self, op: ops.Conv | ops.DeltaRule, state: Array, x: Array, *gates: Array
    ) -> Array:
        if isinstance(op, ops.Conv):
            return convolve(x, self._read(op.taps), state) + self._optional(op.bias)
        q, k, v = np.split(x, [width := op.key_heads * op.key_dim, 2 * width], -1)
        heads = np.arange(op.beta.width)
        served = heads % op.key_heads if op.tiled else heads // (len(heads) // op.key_heads)
        q, k = (each.reshape(len(x), -1, op.key_dim)[:, served] for each in (q, k))
        softplus = np.logaddexp(gates[0] + self._read(op.decay_bias), 0)
        keep, beta = np.exp(-np.exp(self._read(op.log_rates)) * softplus), sigmoid(gates[1])
        return delta_rule(q, k, v.reshape(*beta.shape, -1), keep, beta, state).reshape(len(x), -1)

    def _route(self, op: ops.Route, x: Array) -> Array:
        """Every expert's weight for every token: zero, except for the top k."""
        scores = x @ op.router.read().T + self._optional(op.bias)
        if op.rule == "sigmoid":
            scores = chances = sigmoid(scores)
        else:
            chances = np.exp(scores - scores.max(-1, keepdims=True))
            chances /= chances.sum(-1, keepdims=True)
        merits = scores + self._optional(op.preference)
        weights = np.where(
            np.argsort(np.argsort(-merits, -1, kind="stable"), -1) < op.top_k, chances, 0
        )
        if op.renormalise:
            weights /= weights.sum(-1, keepdims=True) + (1e-6 if op.rule == "sigmoid" else 0)
        return weights * self._optional(op.scales, 1)

    def _experts(self, op: ops.Experts, x: Array, weights: Array) -> Array:
        total = np.zeros_like(x)
        for expert, (gate, up, down) in enumerate(zip(op.gate, op.up, op.down, strict=True)):
            if len(rows := x[chosen := weights[..., expert] != 0]):
                a, b, c = map(self._read, op.biases[expert]) if op.biases else (0, 0, 0)
                inner = gated(
                    self._project(rows, gate) + a, self._project(rows, up) + b, op.activation
                )
                total[chosen] += (self._project(inner, down) + c) * weights[chosen][:, expert, None]
        return total

    def _optional(self, tensor: Tensor | None, neutral: int = 0) -> Array | int:
        return self._read(tensor) if tensor else neutral

    def _project(self, x: Array, weight: Tensor) -> Array:
        rows = x.reshape(-1, x.shape[-1]) @ self._read(weight).T
        return rows.reshape(*x.shape[:-1], len(weight))
