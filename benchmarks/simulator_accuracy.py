"""Records real runs, and counts how many of them the simulator reproduces.

    python benchmarks/simulator_accuracy.py AZURE_CONVERSATION_TRACE.csv

Each run is simulated in three ways, which tell the simulator's error from the machine's drift:

- replay, with drift: the run's record and the profile that it saved, at the speed that the machine
  had in each half second of the run
- replay: the same at the run's mean speed, as `chairlift simulate --trace RECORD` does it
- forecast: with a profile that was measured on other traffic, a minute or two before
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

from tables import report

from chairlift.bench.drivers import Local, play
from chairlift.bench.experiment import Row
from chairlift.bench.profiling import measure_profile
from chairlift.config import EngineOptions
from chairlift.loading.loader import load
from chairlift.loading.profile import Profile
from chairlift.messages import StepStats
from chairlift.models.model import Model, load_model
from chairlift.simulate.run import simulate, simulate_range
from chairlift.simulate.traces import read_trace
from chairlift.simulate.workload import Workload, synthetic

OPTIONS = EngineOptions(speculate="off", max_gap_ms=100)
TOLERANCES = {"output_tokens_per_s": 0.03, "latency_p50_s": 0.1, "first_token_p50_ms": 0.1}
LOADS = (0.5, 0.85, 2.0)  # of capacity. Only past it does throughput depend on more than arrivals
SPELL = 0.5  # seconds


def workloads(azure: Workload, seed: int) -> dict[str, Workload]:
    stretch = azure.requests[100 * seed :][:60]
    return {
        "chat": synthetic(80, (32, 128), (16, 128), seed),
        "long prompts": synthetic(40, (300, 700), (8, 32), seed),
        "Azure": replace(azure, requests=stretch, seed=seed).scaled(length=0.15),
    }


def slowdowns(steps: list[StepStats], profile: Profile, origin: float) -> Callable[[float], float]:
    taken, predicted = Counter(), Counter()
    for step in steps:
        spell = (step.start - origin) // SPELL
        taken[spell] += step.end - step.start
        predicted[spell] += profile.costs.predict(step.shape)
    by_spell = {spell: taken[spell] / predicted[spell] for spell in taken}
    return lambda now: by_spell.get(now // SPELL, 1.0)


def compare(model: Model, workload: Workload, earlier: Profile, folder: Path) -> Row:
    record, saved, steps = folder / "run.jsonl", folder / "profile.json", []
    options = replace(OPTIONS, record=record, save_profile=saved)
    with closing(Local(load(model, options, serving=True))) as local:
        local.engine.subscribe(steps.append)
        origin = time.perf_counter()
        real = play(workload, local).figures()
    recorded, own = read_trace(record), Profile.load(saved)
    simulated = {
        "replay, with drift": simulate(recorded, own, OPTIONS, None, slowdowns(steps, own, origin)),
        "replay": simulate(recorded, own, OPTIONS),
        "forecast": (forecast := simulate_range(workload, earlier, OPTIONS)),
    }
    ranges = forecast["range"]
    return {
        "errors": {
            way: {key: figures[key] / real[key] - 1 for key in TOLERANCES}
            for way, figures in simulated.items()
        },
        "in_range": all(ranges[key][0] <= real[key] <= ranges[key][1] for key in TOLERANCES),
        "spread": own.spread,
        "warned": bool(earlier.warning),
    }


def summary(way: str, runs: list[Row]) -> Row:
    errors = [run["errors"][way] for run in runs]
    close = sum(all(abs(each[key]) <= TOLERANCES[key] for key in each) for each in errors)
    row = {"way": way, "close": f"{close} of {len(runs)}"}
    row |= {key: median(abs(each[key]) for each in errors) for key in TOLERANCES}
    if way == "forecast":
        row |= {"in_range": f"{sum(run['in_range'] for run in runs)} of {len(runs)}", "runs": runs}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=20)
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    model, azure, runs = load_model(flags.model), read_trace(flags.trace), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(flags.rounds):
            earlier = measure_profile(model, OPTIONS)
            for share in LOADS:
                for name, workload in workloads(azure, flags.seed + len(runs)).items():
                    capacity = simulate(workload.scaled(time=0), earlier, OPTIONS)["requests_per_s"]
                    run = compare(model, workload.at_rate(share * capacity), earlier, Path(folder))
                    runs.append({"workload": name, "load": share} | run)
                    print(runs[-1], file=sys.stderr)
    report([summary(way, runs) for way in runs[0]["errors"]], flags.out)


if __name__ == "__main__":
    main()
