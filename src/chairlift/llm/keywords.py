"""The engine's options as an editor and a type checker see them.

Neither runs code, so neither can follow `EngineOptions`. A test keeps the two alike.
"""

from collections.abc import Mapping
from os import PathLike
from typing import Literal, TypedDict

from chairlift.scheduling.policies import Policy

Location = str | PathLike[str]


class EngineKeywords(TypedDict, total=False):
    weights: Literal["auto", "float32", "bf16", "int8", "int7", "int6", "int5", "int4"]
    """Precision of the weights. `auto` is int7 or int8, or a quantised file's own."""
    backend: Literal["native", "reference"]
    """What runs the model."""
    isa: Literal["auto", "avx512", "avx-vnni", "avx2", "neon", "portable"]
    """Vector instructions. By default, the best that the processor has."""
    threads: int | None
    """Compute threads. By default, the usable cores."""
    slots: int
    """Most requests running at once."""
    max_model_len: int | str | None
    """Most tokens in a prompt plus its output, such as 4096 or "32k". By default, the model's."""
    kv_cache_tokens: int | None
    """Size of the shared KV pool. By default, up to half of the free memory."""
    kv_cache_dtype: Literal["auto", "int8"]
    """Precision of the KV pool. `int8` halves its size."""
    max_image_tokens: int | None
    """Most tokens for one picture, which is shrunk to fit. By default the model's, up to 1120."""
    prefix_cache: bool
    """Whether to reuse the KV of prefixes seen before."""
    prefix_cache_tokens: int
    """Most tokens that stay cached for no running request."""
    policy: str | Policy | type[Policy]
    """`continuous`, `interleaved`, `static`, or your own: a `Policy`, or its `module:Class`."""
    prefill_budget: int | None
    """Most prompt tokens in a step. By default 256, or what `max_gap_ms` allows."""
    max_gap_ms: float | None
    """Target for the gap between a stream's tokens."""
    preemption: Literal["auto", "recompute", "swap"]
    """How a request gives up its KV."""
    swap_space_mb: int
    """Most MiB in the scratch file for swapped KV."""
    speculate: Literal["auto", "off"]
    """Whether to check guessed tokens with spare compute."""
    draft_model: Location | None
    """A smaller model with the same vocabulary, whose guesses are checked."""
    lora: Mapping[str, Location] | str | None
    """Adapters by name, as in {"sql": folder}."""
    revision: str | None
    """The model's branch, tag or commit on the hub."""
    record: Location | None
    """A file for the schedule."""
    save_profile: Location | None
    """A file for the learned costs."""
    cache_dir: Location | None
    """Where packed weights and costs are kept, or "off". By default, the user's cache folder."""
    prefix_cache_dir: Location | None
    """Where cached prefixes outlive the process. By default, nowhere."""
    control_tokens_in_messages: bool
    """Whether a message that spells a control token gets it, and so can forge turns."""
