"""How a user describes traffic and its targets, for a simulation and a real run alike."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from chairlift.errors import OptionError, brief
from chairlift.options import option
from chairlift.simulate.traces import MAX_LENGTH, read_trace
from chairlift.simulate.traffic import Targets
from chairlift.simulate.workload import Span, Workload, named, synthetic

WORKLOADS = ("single", "chat", "documents", "shared-prefix", "stall", "stall-7000")
_TINY, _MOST = 1e-9, 2**31


def _workload_names(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if not set(names) <= set(WORKLOADS):
        raise ValueError(f"must be from {', '.join(WORKLOADS)}")
    return names


def _span(text: str) -> Span:
    ends = [int(end) if end.strip().isdecimal() else 0 for end in text.split("-", 1)]
    if min(ends) < 1 or max(ends) > MAX_LENGTH:
        raise ValueError(f"must be one or two numbers from 1 to {MAX_LENGTH:,}, not {brief(text)}")
    return min(ends), max(ends)


@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    trace: Path | None = option(None, "Azure, Mooncake, BurstGPT, a table or a record")
    workload: list[str] | None = option(
        None, ", ".join(WORKLOADS), convert=_workload_names, metavar="NAME,..."
    )
    input: Span | None = option(
        None, "prompt lengths, drawn uniformly", convert=_span, metavar="N[-M]"
    )
    output: Span | None = option(
        None, "output lengths, drawn uniformly", convert=_span, metavar="N[-M]"
    )
    requests: int | None = option(None, "how many; of a trace, the first", least=1, most=10**7)
    rate: float | None = option(
        None, "requests a second: Poisson, or a trace's own bursts", least=_TINY, most=_MOST
    )
    concurrency: int | None = option(None, "most requests in flight", least=1, most=_MOST)
    time_scale: float = option(1.0, "multiplies arrival times", most=_MOST)
    length_scale: float = option(1.0, "multiplies lengths", least=_TINY, most=1000)
    first_token_ms: float | None = option(
        None, "target for the time to the first token", least=_TINY, most=_MOST
    )
    gap_ms: float | None = option(
        None, "target for the gaps between tokens", least=_TINY, most=_MOST
    )

    @property
    def targets(self) -> Targets | None:
        if not (self.first_token_ms or self.gap_ms):
            return None
        return Targets(self.first_token_ms or math.inf, self.gap_ms or math.inf)

    def workloads(self, seed: int) -> list[Workload]:
        if sum(map(bool, (self.trace, self.workload, self.input or self.output))) > 1:
            raise OptionError("give only one of --trace, --workload, and --input with --output")
        if self.rate and self.time_scale != 1:
            raise OptionError("give either --rate or --time-scale")
        return [self._shaped(workload) for workload in self._chosen(seed)]

    def _chosen(self, seed: int) -> list[Workload]:
        if self.trace:
            trace = read_trace(self.trace, seed)
            return [replace(trace, requests=trace.requests[: self.requests])]
        if self.input or self.output or (self.rate and not self.workload):
            inputs, outputs = self.input or (32, 128), self.output or (16, 128)
            return [synthetic(self.requests or 100, inputs, outputs, seed)]
        return [named(name, seed, self.requests) for name in self.workload or ["chat"]]

    def _shaped(self, workload: Workload) -> Workload:
        workload = workload.scaled(self.time_scale, self.length_scale)
        if self.rate:
            workload = workload.at_rate(self.rate)
        return replace(workload, concurrency=self.concurrency or workload.concurrency)
