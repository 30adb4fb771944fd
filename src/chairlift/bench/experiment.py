"""Runs cases in alternation and takes medians, since a machine's speed drifts."""

import logging
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from importlib.metadata import version
from statistics import median
from typing import Any, TypeVar

from chairlift import machine
from chairlift.bench.drivers import GREEDY, Driver, Local, play
from chairlift.config import EngineOptions
from chairlift.loading.loader import load
from chairlift.models.model import Model
from chairlift.simulate.run import engine_figures
from chairlift.simulate.traffic import Targets
from chairlift.simulate.workload import Workload

log = logging.getLogger("chairlift")

Row = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    labels: Row
    workload: Workload
    options: Row = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=GREEDY.copy)
    targets: Targets | None = None


def run_on(target: Driver, case: Case) -> Row:
    traffic = play(case.workload, target, case.sampling)
    for error, count in traffic.errors.most_common(3):
        log.warning("%d requests failed: %s", count, error)
    return traffic.figures(case.targets)


def run_locally(model: Model, case: Case) -> Row:
    """On an engine of its own, warmed up as a server's is."""
    options = EngineOptions.resolve({"max_gap_ms": 0} | case.options)
    with closing(Local(loaded := load(model, options, serving=True))) as local:
        figures, stats = run_on(local, case), local.engine.status(model.name).stats
    swap_bytes = loaded.memory.footprint.layout.swap_bytes
    figures |= engine_figures(stats, swap_bytes, stats.slot_utilization)
    return figures | {"cost_model_error": stats.cost_model_error}


def alternate(cases: Sequence[T], repeats: int, run: Callable[[T, int], Row]) -> list[Row]:
    """Forward, then in reverse, and so on. Each row has its medians, and every run under "runs"."""
    runs: list[list[Row]] = [[] for _ in cases]
    for repeat in range(repeats):
        for index in range(len(cases))[:: -1 if repeat % 2 else 1]:
            runs[index].append(run(cases[index], repeat))
    return [medians(of_case) | {"runs": of_case} for of_case in runs]


def medians(runs: Sequence[Row]) -> Row:
    numeric = (key for key, value in runs[0].items() if isinstance(value, int | float))
    return {key: median(run[key] for run in runs if key in run) for key in numeric}


def environment() -> Row:
    from chairlift._native import supported_isas

    return {
        "processor": machine.processor(),
        "cores": machine.usable_cores(),
        "isas": supported_isas(),
        "system": platform.platform(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("chairlift", "numpy", "tokenizers")},
    }
