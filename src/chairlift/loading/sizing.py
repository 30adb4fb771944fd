"""How large the KV pool and the longest context are, given the options and the memory."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from chairlift import machine
from chairlift.backends.base import Footprint
from chairlift.backends.native.precision import INTEGERS
from chairlift.cache.groups import Cache
from chairlift.cache.layout import Group, Layout, blocks_for
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.config import BLOCK, EngineOptions
from chairlift.errors import ModelError, OptionError
from chairlift.graph.graph import Graph
from chairlift.graph.ops import Attention
from chairlift.scheduling.pacing import THROUGHPUT_BUDGET
from chairlift.speculation.guesses import MAX_DRAFT

WORKING_MEMORY = 100 * 2**20  # activations, logits and a slab of the checkpoint
_LATER_MAPPINGS = 256 * 2**20  # other threads' stacks and heaps, mostly never touched
SHORT_CONTEXT = 8192  # tokens, which most apps count on
_SMALLER = ("bf16", *reversed(INTEGERS))


class Size(NamedTuple):
    blocks: int
    max_model_len: int
    scratch_blocks: int = 0
    layout: Layout = Layout((Group(1),))
    whole_texts: bool = False  # whether a step has to take all of a prompt
    whole_rows: int = 0  # the longest tile that a step has to take all of

    def cache(self, options: EngineOptions) -> Cache:
        caching = options.prefix_cache, options.prefix_cache_tokens
        chunk = self.max_model_len if self.whole_texts else _longest_chunk(options, self.whole_rows)
        return Cache(self.layout, self.blocks, chunk, *caching)


def spare_memory(
    measure: Callable[[EngineOptions], Footprint],
    options: EngineOptions,
    memory: int,
    fitting: bool = False,
) -> int:
    """What the weights leave for KV. A start that is `fitting` them needs room for that first."""

    def held(footprint: Footprint) -> int:
        return footprint.weight_bytes + footprint.adapter_bytes + WORKING_MEMORY

    def need(footprint: Footprint, fitting: bool) -> int:
        kv = footprint.layout.capacity(2)
        return held(footprint) + (max(kv, footprint.fitting_bytes) if fitting else kv)

    wanted, cause = measure(options), ""
    if (space := _address_space(wanted.threads)) is not None and space < memory:
        memory, cause = space, " under this process's limit on address space (ulimit -v or -d)"
    if need(wanted, fitting) <= memory:
        return memory - held(wanted)
    others = (
        {w: need(measure(replace(options, weights=w)), fitting=True) for w in _SMALLER}
        if options.backend == "native" and wanted.weights not in BLOCK_TYPES
        else {}
    )
    if enough := next((weights for weights, size in others.items() if size <= memory), None):
        remedy = f"With weights={enough} (--weights {enough}) it needs {_gib(others[enough])}"
    elif others:
        least = min(others, key=others.__getitem__)
        remedy = f"Even {least} needs {_gib(others[least])}: use a smaller model"
    else:
        remedy = "Use a smaller model or file, on the native backend"
    when = " at its first start" if need(wanted, fitting=False) <= memory else ""
    raise ModelError(
        f"the model does not fit in memory: it needs {_gib(need(wanted, fitting))} with "
        f"{wanted.weights} weights{when}, and {_gib(memory)} is available{cause}. {remedy}"
    )


def _address_space(threads: int) -> int | None:
    """What a limit on it leaves for the model, once the threads have their stacks."""
    if (space := machine.address_space()) is None:
        return None
    stacks = (threads - 1) * machine.thread_stack()
    if stacks > space:
        raise OptionError(
            f"{threads:,} threads need {_gib(stacks)} of address space for their stacks, and this "
            f"process's limit leaves {_gib(space)}: lower threads, or raise ulimit -v or -d"
        )
    return max(space - stacks - _LATER_MAPPINGS, 0)


def longest_context(graph: Graph, options: EngineOptions) -> int:
    """A context that changes the answers to short prompts has to be asked for."""
    if options.max_model_len:
        return graph.context
    ropes = (op.rope for op in graph.each(Attention) if op.rope)
    return min([graph.context, *(r.original for r in ropes if r.kind == "longrope")])


def choose_size(
    options: EngineOptions,
    context: int,
    layout: Layout,
    spare: int,
    whole_texts: bool = False,
    most_tokens: int | None = None,
    whole_rows: int = 0,
) -> Size:
    wanted = options.max_model_len or context
    chunk = wanted if whole_texts else _longest_chunk(options, whole_rows)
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
        if most_tokens:  # other models are to fit beside it, so it takes less than half if it can
            blocks = min(blocks, blocks_for(most_tokens), max(room // 4, blocks_for(SHORT_CONTEXT)))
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
    return Size(blocks, min(wanted, longest), scratch, layout, whole_texts, whole_rows)


def _longest_chunk(options: EngineOptions, whole_rows: int) -> int:
    """A draft model may guess on from the end of a whole budget."""
    return max(options.prefill_budget or THROUGHPUT_BUDGET, whole_rows) + MAX_DRAFT


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
