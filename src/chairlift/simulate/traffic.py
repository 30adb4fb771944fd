"""One run of a workload as its clients see it: who is due next, and the figures at the end."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from chairlift.simulate.workload import Workload

_BIN = math.log(1.002)  # gaps are counted in bins, so that memory does not grow with the steps


class Targets(NamedTuple):
    first_token_ms: float = math.inf
    gap_ms: float = math.inf


@dataclass(slots=True)
class _RequestTimes:
    sent: float
    first: float = math.nan
    last: float = math.nan
    longest_gap: float = 0.0
    tokens: int = 0


class Traffic:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.errors: Counter[str] = Counter()
        self._sent = self._tokens = 0
        self._active: dict[int, _RequestTimes] = {}
        self._finished: dict[int, _RequestTimes] = {}
        self._gaps: Counter[int] = Counter()
        self._now = 0.0

    @property
    def done(self) -> bool:
        return self._sent == len(self.workload.requests) and not self._active

    @property
    def next_time(self) -> float | None:
        """When the next request is due, unless it waits for something other than time."""
        if self._sent == len(self.workload.requests):
            return None
        request = self.workload.requests[self._sent]
        full = len(self._active) >= (self.workload.concurrency or math.inf)
        return (
            None if full or (self._active and self._tokens < request.after_tokens) else request.time
        )

    def due(self, now: float) -> list[int]:
        first = self._sent
        while (time := self.next_time) is not None and time <= now:
            held = self.workload.concurrency or self.workload.requests[self._sent].after_tokens
            self._active[self._sent] = _RequestTimes(sent=max(time, self._now) if held else time)
            self._sent += 1
        return list(range(first, self._sent))

    def sent_at(self, index: int) -> float:
        return self._active[index].sent

    def record_tokens(self, index: int, now: float, tokens: int) -> None:
        times, self._now = self._active[index], now
        if times.tokens:
            times.longest_gap = max(times.longest_gap, now - times.last)
            self._gaps[round(math.log(max(now - times.last, 1e-6)) / _BIN)] += 1
        else:
            times.first = now
        times.last = now
        times.tokens += tokens
        self._tokens += tokens

    def ended(self, index: int, error: str | None = None, tokens: int | None = None) -> None:
        """`tokens` corrects the count, since a server may put several into one chunk."""
        times = self._active.pop(index)
        if error or not times.tokens:
            self.errors[error or "no token came"] += 1
        else:
            times.tokens = tokens or times.tokens
            self._finished[index] = times

    def figures(self, targets: Targets | None = None) -> dict[str, Any]:
        finished, requests = list(self._finished.values()), self.workload.requests
        figures: dict[str, Any] = {"requests": len(finished), "failed": self.errors.total()}
        if not finished:
            return figures
        seconds = max(times.last for times in finished) - min(times.sent for times in finished)
        waits = 1000 * np.array([times.first - times.sent for times in finished])
        worst = 1000 * np.array([times.longest_gap for times in finished])
        figures |= {
            "seconds": seconds,
            "requests_per_s": len(finished) / seconds,
            "input_tokens_per_s": sum(requests[index].input for index in self._finished) / seconds,
            "output_tokens_per_s": sum(times.tokens for times in finished) / seconds,
            "latency_p50_s": float(np.median([times.last - times.sent for times in finished])),
            **{f"first_token_p{q}_ms": float(np.percentile(waits, q)) for q in (50, 95, 99)},
            "first_token_max_ms": float(waits.max()),
            **{f"gap_p{q}_ms": min(self._gap_at(q), float(worst.max())) for q in (50, 95, 99)},
            "gap_max_ms": float(worst.max()),
        }
        if targets:
            met = (waits <= targets.first_token_ms) & (worst <= targets.gap_ms)
            figures["within_targets"] = int(met.sum()) / len(requests)
        return figures

    def figures_of(self, client: str) -> dict[str, Any]:
        requests = self.workload.requests
        finished = [
            times for i, times in self._finished.items() if requests[i].client.name == client
        ]
        if not finished:
            return {"requests": 0}
        waits = 1000 * np.array([times.first - times.sent for times in finished])
        return {
            "requests": len(finished),
            "first_token_p50_ms": float(np.median(waits)),
            "first_token_max_ms": float(waits.max()),
            "gap_max_ms": 1000 * max(times.longest_gap for times in finished),
        }

    def _gap_at(self, percentile: float) -> float:
        left = self._gaps.total() * percentile / 100
        for key, count in sorted(self._gaps.items()):
            if (left := left - count) <= 0:
                return 1000 * math.exp(key * _BIN)
        return 0.0
