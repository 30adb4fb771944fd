"""Runs a plan on the NumPy decoder, by copying between the paged pool and dense caches."""

from itertools import groupby

import numpy as np

from chairlift import machine
from chairlift.backends.base import Footprint, ModelBackend
from chairlift.backends.noise import uniforms
from chairlift.backends.reference.cache import Array, BatchingKvCache, KvCache
from chairlift.backends.reference.decoder import Decoder
from chairlift.backends.reference.sampling import adjust, draw, restrict, score
from chairlift.config import BLOCK, EngineOptions
from chairlift.errors import OptionError
from chairlift.models.model import Model
from chairlift.scheduling.plan import Chunk, Pick


class ReferenceBackend(ModelBackend):
    @staticmethod
    def footprint(model: Model, options: EngineOptions) -> Footprint:
        if options.weights not in ("auto", "float32") or options.isa != "auto" or options.threads:
            raise OptionError(
                "the reference backend computes in float32 on NumPy's own threads: "
                "leave out weights, isa and threads"
            )
        spec = model.spec
        layers, head = 4 * spec.layer_weights, 4 * spec.vocabulary * spec.hidden
        return Footprint(
            weights="float32",
            isa="numpy",
            threads=machine.usable_cores(),
            weight_bytes=layers + head * (1 if spec.tied else 2),
            head_bytes=head,
            layer_bytes=layers,
            block_bytes=4 * BLOCK * len(spec.layers) * 2 * spec.kv_heads * spec.head_dim,
        )

    def __init__(self, model: Model, footprint: Footprint, blocks: int, max_model_len: int) -> None:
        super().__init__()
        spec = model.spec
        self._decoder = Decoder(model, max_model_len)
        self._layers = len(spec.layers)
        self.memory = np.zeros((blocks, footprint.block_bytes), np.uint8)
        shape = (blocks, BLOCK, self._layers, 2, spec.kv_heads, spec.head_dim)
        self._pool = self.memory.view(np.float32).reshape(shape)

    def run(self, chunks: list[Chunk]) -> list[list[Pick]]:
        """A dense batch has one length: decodes go together, and each prompt goes alone."""
        batches = groupby(chunks, lambda chunk: (chunk.decode or id(chunk), len(chunk.tokens)))
        with np.errstate(invalid="ignore", over="ignore"):  # shows as logits that are not finite
            return [picks for _, batch in batches for picks in self._run_batch(list(batch))]

    def close(self) -> None:
        super().close()
        del self._decoder, self._pool

    def _run_batch(self, chunks: list[Chunk]) -> list[list[Pick]]:
        own = [self._gather(chunk) for chunk in chunks]
        batched = [BatchingKvCache(len(chunks)) for _ in range(self._layers)]
        for slot, caches in enumerate(own):
            for layer, cache in enumerate(caches):
                batched[layer].add_request(cache, slot)
        tokens = np.array([chunk.tokens for chunk in chunks])
        states = self._decoder.forward(tokens, np.array([c.start for c in chunks]), batched)
        for chunk, caches in zip(chunks, own, strict=True):
            self._scatter(chunk, caches)
        return [self._pick(chunk, rows) for chunk, rows in zip(chunks, states, strict=True)]

    def _gather(self, chunk: Chunk) -> list[KvCache]:
        past = self._pool[_places(chunk, 0, chunk.start)].transpose(1, 2, 3, 0, 4)
        caches = [KvCache() for _ in past]
        for cache, (keys, values) in zip(caches, past, strict=True):
            cache.update_and_fetch(keys, values)
        return caches

    def _scatter(self, chunk: Chunk, caches: list[KvCache]) -> None:
        nothing = np.empty((self._pool.shape[-2], 0, self._pool.shape[-1]), np.float32)
        held = [cache.update_and_fetch(nothing, nothing) for cache in caches]
        new = np.array([[part[:, chunk.start :] for part in layer] for layer in held])
        self._pool[_places(chunk, chunk.start, len(chunk.tokens))] = new.transpose(3, 0, 1, 2, 4)

    def _pick(self, chunk: Chunk, states: Array) -> list[Pick]:
        sequence, params = chunk.sequence, chunk.sequence.params
        rows = iter(
            self._decoder.logits(states[len(states) - len(chunk.targets) - chunk.samples :])
        )
        picks = [score(next(rows), target, params.prompt_logprobs) for target in chunk.targets]
        guide = sequence.guide if chunk.samples else None
        masks = guide.masks(sequence.tokens, chunk.draft) if guide else [b""] * chunk.samples
        for ahead, (logits, uniform) in enumerate(zip(rows, uniforms(chunk), strict=True)):
            history = sequence.tokens + chunk.draft[:ahead]
            adjusted = restrict(
                adjust(logits, params, history, sequence.prompt_length), masks[ahead]
            )
            picks.append(score(logits, draw(adjusted, params, uniform), params.logprobs))
        return picks


def _places(chunk: Chunk, first: int, count: int) -> tuple[Array, Array]:
    """The block and the offset within it for each of a run of positions."""
    positions = np.arange(first, first + count)
    return np.array(chunk.sequence.table.blocks)[positions // BLOCK], positions % BLOCK
