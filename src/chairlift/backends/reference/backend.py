"""Runs a batch on the NumPy interpreter, by copying between the paged pool and dense caches."""

from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from chairlift import machine
from chairlift.backends.base import Footprint
from chairlift.backends.noise import uniform
from chairlift.backends.reference.cache import Array, BatchingKvCache, KvCache
from chairlift.backends.reference.interpreter import Interpreter
from chairlift.backends.reference.sampling import adjust, draw, restrict, score
from chairlift.backends.swap import HostBackend
from chairlift.config import BLOCK, EngineOptions
from chairlift.errors import OptionError
from chairlift.graph.graph import Graph
from chairlift.graph.ops import Attention, Embed, Experts
from chairlift.graph.work import count_weights, count_work
from chairlift.scheduling.batch import Batch, Opening, Pick


@dataclass
class _Slot:
    opening: Opening
    blocks: list[int] = field(default_factory=list)

    def places(self, first: int, count: int) -> tuple[Array, Array]:
        """The block and the offset within it for each of a run of positions."""
        positions = np.arange(first, first + count)
        return np.array(self.blocks)[positions // BLOCK], positions % BLOCK


class _Chunk(NamedTuple):
    slot: _Slot
    start: int
    tokens: list[int]
    scored: int
    sampled: int


class ReferenceBackend(HostBackend):
    @staticmethod
    def footprint(graph: Graph, options: EngineOptions) -> Footprint:
        chosen = {options.isa, options.kv_cache_dtype} != {"auto"} or options.threads
        if chosen or options.weights not in ("auto", "float32"):
            raise OptionError(
                "the reference backend computes in float32 on NumPy's own threads: "
                "leave out weights, kv_cache_dtype, isa and threads"
            )
        work, experts = count_work(graph), count_weights(graph.each(Experts))
        untied = count_weights(op for op in graph.each(Embed) if op.table != graph.output.table)
        return Footprint(
            weights="float32",
            kv="float32",
            isa="numpy",
            threads=machine.usable_cores(),
            weight_bytes=4 * (work.dense + experts + work.head + untied),
            head_bytes=4 * work.head,
            layer_bytes=4 * work.dense,
            expert_bytes=4 * experts,
            block_bytes=4 * BLOCK * sum(2 * op.k.width for op in graph.each(Attention)),
        )

    def __init__(self, graph: Graph, footprint: Footprint, blocks: int, max_model_len: int) -> None:
        super().__init__(pool := np.zeros((blocks, footprint.block_bytes), np.uint8))
        self._interpreter = Interpreter(graph, max_model_len)
        self._slots: dict[int, _Slot] = {}
        layers = graph.each(Attention)
        edges = list(accumulate(2 * op.k.width for op in layers))
        parts = np.split(pool.view(np.float32).reshape(blocks, BLOCK, -1), edges[:-1], axis=-1)
        self._layers = [  # views of the pool, as block, offset, key or value, H, D
            part.reshape(blocks, BLOCK, 2, -1, op.head_dim)
            for part, op in zip(parts, layers, strict=True)
        ]

    def sibling(
        self, graph: Graph, footprint: Footprint, blocks: int, max_model_len: int
    ) -> "ReferenceBackend":
        return ReferenceBackend(graph, footprint, blocks, max_model_len)

    def open(self, opening: Opening) -> None:
        self._slots[opening.slot] = _Slot(opening)

    def run(self, batch: Batch) -> tuple[list[Pick], None]:
        """A dense batch has one length: one-token decodes go together, and all else goes alone."""
        chunks, masks = self._unpack(batch), dict(batch.masks)
        picks: list[Pick] = []
        with np.errstate(invalid="ignore", over="ignore"):  # shows as logits that are not finite
            for _, group in groupby(chunks, lambda c: _is_decode(c) or id(c)):
                for chunk, states in self._forward(list(group)):
                    self._pick(chunk, states, masks, picks)
        return picks, None

    def close(self) -> None:
        super().close()
        del self._interpreter, self._layers

    def _unpack(self, batch: Batch) -> list[_Chunk]:
        for slot, index, block in np.reshape(batch.edits, (-1, 3)).tolist():
            self._slots[slot].blocks[index : index + 1] = [block]
        chunks, first = [], 0
        for i, (start, length) in enumerate(zip(batch.starts, batch.lengths, strict=True)):
            own, tokens = self._slots[batch.slots[i]], batch.tokens[first : first + length]
            own.opening.tokens[start : start + length] = tokens
            chunks.append(_Chunk(own, start, tokens, batch.scored[i], batch.sampled[i]))
            first += length
        return chunks

    def _forward(self, chunks: list[_Chunk]) -> list[tuple[_Chunk, Array]]:
        own = [[_gather(layer, chunk) for chunk in chunks] for layer in self._layers]
        batched = [BatchingKvCache(len(chunks)) for _ in own]
        for together, caches in zip(batched, own, strict=True):
            for slot, cache in enumerate(caches):
                together.add_request(cache, slot)
        tokens, starts = np.array([c.tokens for c in chunks]), np.array([c.start for c in chunks])
        states = self._interpreter.forward(tokens, starts, batched)
        for layer, caches in zip(self._layers, own, strict=True):
            for chunk, cache in zip(chunks, caches, strict=True):
                _scatter(layer, chunk, cache)
        return list(zip(chunks, states, strict=True))

    def _pick(
        self, chunk: _Chunk, states: Array, masks: dict[int, bytes], picks: list[Pick]
    ) -> None:
        _, params, seed, tokens, prompt_length = chunk.slot.opening
        end, outputs = chunk.start + len(states), chunk.scored + chunk.sampled
        rows = self._interpreter.logits(states[len(states) - outputs :])
        for position, logits in enumerate(rows, end - outputs + 1):  # of the token that follows
            if position <= end - chunk.sampled:
                picks.append(score(logits, tokens[position], params.prompt_logprobs))
                continue
            adjusted = adjust(logits, params, tokens[:position], prompt_length)
            allowed = restrict(adjusted, masks.get(len(picks), b""))
            token = draw(allowed, params, uniform(seed, position))
            picks.append(score(logits, token, params.logprobs))


def _is_decode(chunk: _Chunk) -> bool:
    return len(chunk.tokens) == 1 and chunk.start >= chunk.slot.opening.prompt_length


def _gather(layer: Array, chunk: _Chunk) -> KvCache:
    cache = KvCache()
    cache.update_and_fetch(*layer[chunk.slot.places(0, chunk.start)].transpose(1, 2, 0, 3))
    return cache


def _scatter(layer: Array, chunk: _Chunk, cache: KvCache) -> None:
    nothing = np.empty((layer.shape[-2], 0, layer.shape[-1]), np.float32)
    new = np.array([part[:, chunk.start :] for part in cache.update_and_fetch(nothing, nothing)])
    layer[chunk.slot.places(chunk.start, len(chunk.tokens))] = new.transpose(2, 0, 1, 3)
