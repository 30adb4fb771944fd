"""How large the KV pool and the longest context are, given the options and the memory."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from chairlift.backends.base import Footprint
from chairlift.cache.groups import Cache
from chairlift.cache.layout import Group, Layout, blocks_for
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.config import BLOCK, EngineOptions
from chairlift.errors import ModelError, OptionError
from chairlift.scheduling.pacing import THROUGHPUT_BUDGET
from chairlift.scheduling.speculation import MAX_DRAFT

_WORKING_MEMORY = 100 * 2**20  # activations, logits and a slab of the checkpoint
_SMALLER = ("bf16", "int8", "int4")


class Size(NamedTuple):
    blocks: int
    max_model_len: int
    scratch_blocks: int = 0
    layout: Layout = Layout((Group(1),))

    def cache(self, options: EngineOptions) -> Cache:
        caching = options.prefix_cache, options.prefix_cache_tokens
        return Cache(self.layout, self.blocks, _longest_chunk(options), *caching)


def spare_memory(
    measure: Callable[[EngineOptions], Footprint], options: EngineOptions, memory: int
) -> int:
    """What the weights leave for KV."""

    def need(footprint: Footprint) -> int:
        return (
            footprint.weight_bytes
            + footprint.adapter_bytes
            + _WORKING_MEMORY
            + footprint.layout.capacity(2)
        )

    if need(own := measure(options)) <= memory:
        return memory - need(own) + own.layout.capacity(2)
    others = (
        {w: need(measure(replace(options, weights=w))) for w in _SMALLER}
        if options.backend == "native" and own.weights not in BLOCK_TYPES
        else {}
    )
    if fitting := next((weights for weights, size in others.items() if size <= memory), None):
        remedy = f"With weights={fitting} (--weights {fitting}) it needs {_gib(others[fitting])}"
    else:
        remedy = f"Even int4 needs {_gib(others['int4'])}: " if others else ""
        remedy += (
            "use a smaller model"
            if others
            else "Use a smaller model or file, on the native backend"
        )
    raise ModelError(
        f"the model does not fit in memory: it needs {_gib(need(own))} with {own.weights} "
        f"weights, and {_gib(memory)} is available. {remedy}"
    )


def choose_size(options: EngineOptions, context: int, layout: Layout, spare: int) -> Size:
    wanted, chunk = options.max_model_len or context, _longest_chunk(options)
    if wanted > context:
        raise OptionError(f"max_model_len is {wanted:,}, but the model's context is {context:,}")

    def blocks_in(size: int) -> int:
        return -((layout.capacity(0) - size) // layout.block_bytes)

    room = (spare - layout.capacity(0)) // layout.block_bytes
    if options.kv_cache_tokens:
        blocks = blocks_for(options.kv_cache_tokens)
    else:
        enough = blocks_in(options.slots * layout.capacity(blocks_for(wanted)))
        blocks = min(enough, room // 2, 2**24)
        blocks = max(blocks, blocks_in(layout.most_bytes(options.max_model_len or 1, chunk)))
    if blocks > room:
        raise OptionError(
            f"a KV pool of {blocks * BLOCK:,} tokens takes {_gib(layout.capacity(blocks))}, "
            f"and memory holds {room * BLOCK:,} tokens: lower kv_cache_tokens or max_model_len"
        )
    longest = options.kv_cache_tokens or bisect_right(
        range(1, wanted + 1), layout.capacity(blocks), key=lambda n: layout.most_bytes(n, chunk)
    )
    if options.max_model_len and wanted > longest:
        raise OptionError(f"max_model_len is {wanted:,}, but kv_cache_tokens is only {longest:,}")
    scratch = options.swap_space_mb * 2**20 // layout.swap_bytes
    return Size(blocks, min(wanted, longest), scratch, layout)


def _longest_chunk(options: EngineOptions) -> int:
    """A draft model may guess on from the end of a whole budget."""
    return (options.prefill_budget or THROUGHPUT_BUDGET) + MAX_DRAFT


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
