"""How large the KV pool and the longest context are, given the options and the memory."""

from typing import NamedTuple

from chairlift.backends.base import Footprint
from chairlift.cache.full import FullCache
from chairlift.cache.interface import Cache
from chairlift.cache.pool import BlockPool, blocks_for
from chairlift.config import BLOCK, EngineOptions
from chairlift.errors import ModelError, OptionError

_WORKING_MEMORY = 100 * 2**20  # activations, logits and a slab of the checkpoint


class Size(NamedTuple):
    blocks: int
    max_model_len: int
    scratch_blocks: int = 0
    block_bytes: int = 1

    def cache(self, options: EngineOptions) -> Cache:
        pool = BlockPool(self.blocks, options.prefix_cache_tokens // BLOCK)
        return FullCache(pool, self.block_bytes, options.prefix_cache)


def spare_memory(footprint: Footprint, memory: int) -> int:
    """What the weights leave for KV."""
    spare = memory - footprint.weight_bytes - _WORKING_MEMORY
    if spare < 2 * footprint.block_bytes:
        smaller = "a smaller model" if footprint.weights == "int4" else "int8 or int4 weights"
        raise ModelError(
            f"the model does not fit in memory: it needs {_gib(memory - spare)} with "
            f"{footprint.weights} weights, and {_gib(memory)} is available. Use {smaller}"
        )
    return spare


def choose_size(options: EngineOptions, context: int, block_bytes: int, spare: int) -> Size:
    wanted = options.max_model_len or context
    if wanted > context:
        raise OptionError(f"max_model_len is {wanted:,}, but the model's context is {context:,}")
    room = spare // block_bytes
    if options.kv_cache_tokens:
        blocks = blocks_for(options.kv_cache_tokens)
    else:
        blocks = min(options.slots * blocks_for(wanted), room // 2, 2**24)
        blocks = max(blocks, blocks_for(options.max_model_len or 0))
    if blocks > room:
        raise OptionError(
            f"a KV pool of {blocks * BLOCK:,} tokens takes {_gib(blocks * block_bytes)}, "
            f"and memory holds {room * BLOCK:,} tokens: lower kv_cache_tokens or max_model_len"
        )
    pool = options.kv_cache_tokens or blocks * BLOCK
    if options.max_model_len and wanted > pool:
        raise OptionError(f"max_model_len is {wanted:,}, but kv_cache_tokens is only {pool:,}")
    return Size(
        blocks, min(wanted, pool), options.swap_space_mb * 2**20 // block_bytes, block_bytes
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
