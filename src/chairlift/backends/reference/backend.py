"""Runs a batch on the NumPy interpreter, by copying between the paged pool and dense caches."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from chairlift import machine
from chairlift.backends.base import Footprint
from chairlift.backends.noise import uniform
from chairlift.backends.reference.cache import Array, BatchingKvCache, KvCache
from chairlift.backends.reference.interpreter import Interpreter, PictureRows
from chairlift.backends.reference.sampling import adjust, draw, restrict, score
from chairlift.backends.swap import HostBackend
from chairlift.config import BLOCK, EngineOptions
from chairlift.errors import OptionError
from chairlift.graph.graph import Graph
from chairlift.graph.ops import Attention, Conv, DeltaRule, Embed, Experts, Op
from chairlift.graph.work import count_weights, count_work
from chairlift.scheduling.batch import Batch, NewSequence, Outcome, SampledToken


@dataclass
class _Slot:
    opening: NewSequence
    tables: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))

    def places(self, group: int, first: int, end: int) -> tuple[Array, Array]:
        """The block and the offset within it for each of a run of positions."""
        blocks = [self.tables[group][position // BLOCK] for position in range(first, end)]
        return np.array(blocks, int), np.arange(first, end) % BLOCK


class _Kept(NamedTuple):
    """An op's part of a pool. KV lies as block, offset, key or value, H, D."""

    group: int
    view: Array


class _Chunk(NamedTuple):
    slot: _Slot
    start: int
    tokens: list[int]
    scored: int
    sampled: int
    row: int  # its first, in the batch


class ReferenceBackend(HostBackend):
    @staticmethod
    def footprint(graph: Graph, options: EngineOptions) -> Footprint:
        chosen = {options.isa, options.kv_cache_dtype} != {"auto"} or options.threads
        if chosen or options.weights not in ("auto", "float32"):
            raise OptionError(
                "the reference backend computes in float32 on NumPy's own threads: "
                "leave out weights, kv_cache_dtype, isa and threads"
            )
        body, tail = count_work(graph.body), count_work(graph.tail)
        experts = count_weights(graph.each(Experts))
        untied = count_weights(
            op for op in graph.each(Embed) if op.matrices != graph.output.matrices
        )
        return Footprint(
            weights="float32",
            kv="float32",
            isa="numpy",
            threads=machine.usable_cores(),
            weight_bytes=4 * (body.dense + experts + tail.dense + untied),
            head_bytes=4 * tail.dense,
            layer_bytes=4 * body.dense,
            expert_bytes=4 * experts,
            layout=graph.lay_out(_state_bytes)[0],
        )

    def __init__(
        self,
        graph: Graph,
        footprint: Footprint,
        blocks: int,
        max_model_len: int,
        device: None = None,
    ) -> None:
        layout, places = graph.lay_out(_state_bytes)
        shapes = zip(layout.counts(blocks), layout.groups, strict=True)
        super().__init__(
            [np.zeros((n, g.block_bytes), np.uint8) for n, g in shapes], layout.swap_bytes
        )
        self._sequence_bias = graph.sequence_bias
        self._interpreter = Interpreter(graph, max_model_len)
        self._adapters = {adapter.name: adapter for adapter in graph.adapters}
        self._gives_vectors = bool(graph.pool)
        self._pictures: tuple[PictureRows, Array] | None = None  # of the step in progress
        self._slots: dict[int, _Slot] = {}
        self._kept: dict[Op, _Kept] = {}
        for op in graph.writers:
            group, first = places[op]
            view = self.pools[group][:, first : first + _state_bytes(op)].view(np.float32)
            if isinstance(op, Attention):
                view = view.reshape(len(view), BLOCK, 2, -1, op.head_dim)
            self._kept[op] = _Kept(group, view)

    def open(self, opening: NewSequence) -> None:
        self._slots[opening.slot] = _Slot(opening)

    def run(self, batch: Batch, seconds: float) -> Outcome:
        """A dense batch has one length: one-token decodes go together, and all else goes alone."""
        chunks, masks = self._unpack(batch), dict(batch.masks)
        self._pictures = _picture_rows(batch) if batch.features or batch.coordinates else None
        picks: list[SampledToken] = []
        vectors = []
        with np.errstate(invalid="ignore", over="ignore"):  # shows as logits that are not finite
            for _, group in groupby(chunks, lambda c: _is_decode(c) or id(c)):
                for chunk, states in self._forward(list(group)):
                    if self._gives_vectors:
                        vectors += [states[-1]] * chunk.sampled
                    else:
                        self._pick(chunk, states, masks, picks)
        return Outcome(picks, 0.0, vectors=vectors)

    def close(self) -> None:
        super().close()
        del self._interpreter, self._kept

    def _unpack(self, batch: Batch) -> list[_Chunk]:
        for slot, group, index, block in np.reshape(batch.edits, (-1, 4)).tolist():
            self._slots[slot].tables[group][index] = block
        chunks, first = [], 0
        for i, (start, length) in enumerate(zip(batch.starts, batch.lengths, strict=True)):
            own, tokens = self._slots[batch.slots[i]], batch.tokens[first : first + length]
            own.opening.tokens[start : start + length] = tokens
            chunks.append(_Chunk(own, start, tokens, batch.scored[i], batch.sampled[i], first))
            first += length
        return chunks

    def _forward(self, chunks: list[_Chunk]) -> list[tuple[_Chunk, Array]]:
        """A chunk runs in pieces, which end wherever its recurrent state is to be saved."""
        length = len(chunks[0].tokens)
        recurrent = {kept.group for op, kept in self._kept.items() if not isinstance(op, Attention)}
        slot, start = chunks[0].slot, chunks[0].start
        saves = {
            i + 1
            for g in recurrent
            for i in range(length)
            if slot.tables[g].get(start + i, -1) >= 0
        }
        pieces = [
            self._pass([_part(c, a, b) for c in chunks])
            for a, b in pairwise(sorted({0, *saves, length}))
        ]
        return list(zip(chunks, np.concatenate(pieces, 1), strict=True))

    def _pass(self, chunks: list[_Chunk]) -> Array:
        layers = {op: kept for op, kept in self._kept.items() if isinstance(op, Attention)}
        own = [[_gather(kept, op.window, chunk) for chunk in chunks] for op, kept in layers.items()]
        batched = [BatchingKvCache(len(chunks)) for _ in own]
        for together, caches in zip(batched, own, strict=True):
            for slot, cache in enumerate(caches):
                together.add_request(cache, slot)
        states = {
            op: np.array(
                [
                    view[c.slot.tables[g][c.start - 1]] if c.start else np.zeros_like(view[0])
                    for c in chunks
                ]
            )
            for op, (g, view) in self._kept.items()
            if op not in layers
        }
        tokens, starts = np.array([c.tokens for c in chunks]), np.array([c.start for c in chunks])
        adapters = [self._adapters.get(chunk.slot.opening.params.lora or "") for chunk in chunks]
        boundary = chunks[0].slot.opening.boundary
        pictures = None
        if self._pictures:
            whole, stand_ins = self._pictures
            rows = np.array([c.row + np.arange(len(c.tokens)) for c in chunks])
            pictures = PictureRows(*(each[rows] for each in whole))
            tokens = np.where(pictures.in_tile, stand_ins[rows], tokens)
        hidden = self._interpreter.forward(
            tokens, starts, batched, states, adapters, boundary, pictures
        )
        for kept, caches in zip(layers.values(), own, strict=True):
            for chunk, cache in zip(chunks, caches, strict=True):
                _scatter(kept, chunk, cache)
        for op, state in states.items():
            group, view = self._kept[op]
            view[[c.slot.tables[group][c.start + len(c.tokens) - 1] for c in chunks]] = state
        return hidden

    def _pick(
        self, chunk: _Chunk, states: Array, masks: dict[int, bytes], picks: list[SampledToken]
    ) -> None:
        _, params, seed, tokens, prompt_length, _ = chunk.slot.opening
        end, outputs = chunk.start + len(states), chunk.scored + chunk.sampled
        rows = self._interpreter.logits(states[len(states) - outputs :])
        for position, logits in enumerate(rows, end - outputs + 1):  # of the token that follows
            if position <= end - chunk.sampled:
                picks.append(score(logits, tokens[position], params.prompt_logprobs))
                continue
            adjusted = adjust(logits, params, tokens[:position], prompt_length, self._sequence_bias)
            allowed = restrict(adjusted, masks.get(len(picks), b""))
            token = draw(allowed, params, uniform(seed, position))
            picks.append(score(logits, token, params.logprobs))


def _part(chunk: _Chunk, first: int, end: int) -> _Chunk:
    tokens = chunk.tokens[first:end]
    return chunk._replace(start=chunk.start + first, tokens=tokens, row=chunk.row + first)


def _picture_rows(batch: Batch) -> tuple[PictureRows, Array]:
    """For all of a batch's rows, with the token at which each of a tile's reads tables."""
    chunks = zip(batch.starts, batch.lengths, strict=True)
    positions = np.concatenate([np.arange(start, start + length) for start, length in chunks])
    coordinates = np.repeat(positions[:, None], 3, 1)
    for first, given in batch.coordinates:
        coordinates[first : first + len(given)] = given
    width = max((rows.values.shape[1] for rows in batch.features), default=0)
    features = np.zeros((len(positions), width), np.float32)
    stand_ins, last_seen = np.full_like(positions, -1), np.zeros_like(positions)
    for first, values, stand_in, last in batch.features:
        own = slice(first, first + len(values))
        features[own], stand_ins[own], last_seen[own] = values, stand_in, last
    return PictureRows(coordinates, last_seen, stand_ins >= 0, features), stand_ins


def _is_decode(chunk: _Chunk) -> bool:
    """One that ends a block goes alone, since a later chunk may start from that block."""
    ends_block = (chunk.start + 1) % BLOCK == 0
    return (
        len(chunk.tokens) == 1
        and chunk.start >= chunk.slot.opening.prompt_length
        and not ends_block
    )


def _state_bytes(op: Op) -> int:
    if isinstance(op, Conv):
        return 4 * op.width * op.history
    if isinstance(op, DeltaRule):
        return 4 * op.width * op.key_dim
    assert isinstance(op, Attention)
    return 4 * BLOCK * 2 * op.k.width


def _gather(kept: _Kept, window: int | None, chunk: _Chunk) -> KvCache:
    cache, first = KvCache(), max(chunk.start + 1 - window, 0) if window else 0
    held = kept.view[chunk.slot.places(kept.group, first, chunk.start)]
    cache.update_and_fetch(*held.transpose(1, 2, 0, 3))
    return cache


def _scatter(kept: _Kept, chunk: _Chunk, cache: KvCache) -> None:
    (group, view), rows = kept, len(chunk.tokens)
    nothing = np.empty((view.shape[-2], 0, view.shape[-1]), np.float32)
    new = np.array([part[:, -rows:] for part in cache.update_and_fetch(nothing, nothing)])
    view[chunk.slot.places(group, chunk.start, chunk.start + rows)] = new.transpose(2, 0, 1, 3)
