"""The highest rate that one machine sustains within latency targets, found by simulation."""

from dataclasses import dataclass, replace
from typing import Any

from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.loading.profile import Profile
from chairlift.simulate.run import simulate
from chairlift.simulate.traffic import Targets
from chairlift.simulate.workload import Workload

_SLOTS = (4, 12, 32)
_GAP_SHARE = 0.85  # of the target goes to the scheduler, since real steps scatter around its aim
_MOST_LOAD = 0.9  # of saturation: any nearer, a sample of traffic hides a queue that would grow
_LOADS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 1.0)


@dataclass(frozen=True)
class Capacity:
    rate: float  # 0 where the targets cannot be met
    options: dict[str, Any]
    figures: dict[str, Any]  # at that rate, or else with requests served one by one
    curve: list[dict[str, Any]]
    obstacle: str | None = None
    rate_range: tuple[float, float] = (0.0, 0.0)  # on the slower and the faster machine


class Planner:
    """The targets hold for the 95th percentile of first tokens and the 99th of gaps."""

    def __init__(
        self, workload: Workload, profile: Profile, targets: Targets, headroom: float
    ) -> None:
        self._workload = workload
        self._targets = targets
        self._profile = profile.slower(1 + headroom)

    def plan(self, given: dict[str, Any]) -> Capacity:
        """Searches over the options that are not given."""
        if EngineOptions.resolve(given).takes_gap_target:
            given = {"max_gap_ms": round(self._targets.gap_ms * _GAP_SHARE)} | given
        candidates = [given] if "slots" in given else [{"slots": n} | given for n in _SLOTS]
        alone = self._run(replace(self._workload.scaled(time=0), concurrency=1), candidates[0])
        if obstacle := self._obstacle(alone):
            return Capacity(0.0, candidates[0], alone, [], obstacle)

        rated = [(*self._highest_rate(options), options) for options in candidates]
        rate, saturation, options = max(rated, key=lambda entry: entry[0])
        curve = [
            {"rate": load * saturation}
            | self._run(self._workload.at_rate(load * saturation), options)
            for load in _LOADS
        ]
        if not rate:
            burst = (
                "the traffic's bursts miss the targets at any rate, though lone requests meet them"
            )
            return Capacity(0.0, options, alone, curve, burst)
        factor = 1 + self._profile.spread
        rates = [rate] + [
            Planner(self._workload, self._profile, self._targets, f - 1)._highest_rate(options)[0]
            for f in (factor, 1 / factor)
        ]
        figures = self._run(self._workload.at_rate(rate), options)
        return Capacity(rate, options, figures, curve, rate_range=(min(rates), max(rates)))

    def _highest_rate(self, options: dict[str, Any]) -> tuple[float, float]:
        flood = replace(self._workload.scaled(time=0), concurrency=2 * options["slots"])
        saturation = self._run(flood, options)["requests_per_s"]
        low, high = 0.0, _MOST_LOAD * saturation
        for attempt in range(8):
            rate = (low + high) / 2 if attempt else high
            if self._obstacle(self._run(self._workload.at_rate(rate), options)):
                high = rate
            elif (low := rate) > 0.96 * high:
                break
        return low, saturation

    def _run(self, workload: Workload, options: dict[str, Any]) -> dict[str, Any]:
        figures = simulate(workload, self._profile, EngineOptions.resolve(options))
        if figures["failed"]:
            raise OptionError(
                f"{figures['failed']} of the prompts do not fit in the context: shorten them with "
                "--length-scale, or profile a model with a longer one"
            )
        return figures

    def _obstacle(self, figures: dict[str, Any]) -> str | None:
        if (gap := figures["gap_p99_ms"]) > self._targets.gap_ms:
            return f"even for one request at a time, a decode step takes up to {gap:.0f} ms"
        if (wait := figures["first_token_p95_ms"]) > self._targets.first_token_ms:
            return (
                f"even for one request at a time, the longer prompts take {wait:.0f} ms to prefill"
            )
        return None
