"""Compares simulated with real runs of three workloads, at 50% and 85% of capacity.

The profile is measured on other traffic just before each pair of runs. For each figure, it
counts the real runs that fall inside the simulator's range, and gives that range's median ends.

    python benchmarks/simulator_accuracy.py AZURE_CONVERSATION_TRACE.csv
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import median

from tables import report

from chairlift.bench.experiment import Case, run_locally
from chairlift.bench.profiling import measure_profile
from chairlift.config import EngineOptions
from chairlift.models.model import load_model
from chairlift.simulate.run import simulate, simulate_range
from chairlift.simulate.traces import read_trace
from chairlift.simulate.workload import synthetic

OPTIONS = {"weights": "int8", "speculate": "off", "max_gap_ms": 100}
FIGURES = {
    "output_tokens_per_s": "throughput",
    "gap_p50_ms": "gap p50",
    "latency_p50_s": "latency p50",
    "first_token_p95_ms": "first token p95",
    "gap_p95_ms": "gap p95",
}


def accuracy(pairs: list[tuple[dict, dict]], key: str) -> dict:
    runs = [
        [x / guess[key] - 1 for x in (real[key], *guess["range"][key])] for real, guess in pairs
    ]
    errors, lows, highs = zip(*runs, strict=True)
    return {
        "figure": FIGURES[key],
        "inside": f"{sum(low <= error <= high for error, low, high in runs)} of {len(runs)}",
        "range": f"{median(lows):+.0%} to {median(highs):+.0%}",
        "error": median(map(abs, errors)),
        "runs": runs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    model, options = load_model(flags.model), EngineOptions(**OPTIONS)
    azure = read_trace(flags.trace)
    workloads = {
        "chat": synthetic(40, (32, 128), (16, 128), seed=11),
        "long prompts": synthetic(12, (300, 700), (8, 32), seed=12),
        "Azure": replace(azure, requests=azure.requests[1000:1030]).scaled(length=0.15),
    }
    pairs: list[tuple[dict, dict]] = []
    capacity: dict[str, float] = {}
    for _ in range(flags.rounds):
        for name, workload in workloads.items():
            profile = measure_profile(model, options)
            flood = simulate(workload.scaled(time=0), profile, options)
            for load in (0.5, 0.85):
                paced = workload.at_rate(load * capacity.setdefault(name, flood["requests_per_s"]))
                pair = (
                    run_locally(model, Case({}, paced, OPTIONS)),
                    simulate_range(paced, profile, options),
                )
                pairs.append(pair)
    report([accuracy(pairs, key) for key in FIGURES], flags.out)


if __name__ == "__main__":
    main()
