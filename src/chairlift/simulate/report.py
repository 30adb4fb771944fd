"""What a simulation or a benchmark reports: rows of figures, and which of them to show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# Of a run of traffic: the heading of each column, and the title of each chart.
FIGURES = {
    "requests": "requests",
    "failed": "failed",
    "seconds": "s",
    "output_tokens_per_s": "output tokens/s",
    "first_token_p50_ms": "first token p50, ms",
    "first_token_p95_ms": "p95",
    "first_token_max_ms": "max",
    "gap_p50_ms": "gap p50, ms",
    "gap_p99_ms": "p99",
    "gap_max_ms": "max",
    "preemptions": "preemptions",
    "within_targets": "within targets",
}
CHARTED = {
    "output_tokens_per_s": "output tokens/s",
    "first_token_p95_ms": "first token p95, ms",
    "gap_p99_ms": "gap p99, ms",
}


@dataclass(frozen=True)
class Report:
    rows: list[dict[str, Any]]
    labels: Sequence[str]  # the first is the chart's x, and the others tell its series apart
    columns: Mapping[str, str]
    charted: Mapping[str, str]
    extra: Mapping[str, Any] = field(default_factory=dict)
