"""What a model in an engine is, and what it has done so far. These are copies, not live state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from chairlift.scheduling.counters import Counters


@dataclass(kw_only=True)
class Stats(Counters):
    model: str
    weights: str
    isa: str
    threads: int
    slots: int
    kv_cache_tokens: int
    max_model_len: int
    running: int
    waiting: int
    kv_usage: float
    swapped_bytes: int
    slot_utilization: float
    longest_decode_gap: float
    cost_model_error: float


class ModelStatus(NamedTuple):
    stats: Stats
    max_gap: float  # the target in seconds, or 0 for none
    slowdown: float  # of the machine, against the cost model
    clients: Mapping[str, tuple[int, int]]  # the sequences that each has running, and waiting
