"""`chairlift plan`."""

import json
import logging
import math
import shlex
from dataclasses import asdict, replace
from typing import Any

from chairlift.cli import traffic
from chairlift.cli.flags import Flags, Parser, add_engine, add_json, engine_given, flag, number
from chairlift.errors import OptionError
from chairlift.simulate.planner import Planner
from chairlift.simulate.plots import chart, check_plot
from chairlift.simulate.report import CHARTED

log = logging.getLogger("chairlift")

SAMPLE = 300  # requests simulated at each rate, unless --requests says otherwise


def add_flags(parser: Parser) -> None:
    traffic.add_traffic(parser)
    traffic.add_profile(parser)
    parser.add_argument(
        "--headroom",
        type=number(float, 0, 10),
        default=0.2,
        metavar="X",
        help="plan for steps this much slower than the profile's (default: %(default)s)",
    )
    traffic.add_seed_and_plot(parser)
    add_json(parser)
    add_engine(parser, [name for name in traffic.SIMULATED if name != "record"])


def run(flags: Flags) -> int:
    check_plot(flags.plot)
    flags.requests = flags.requests or (None if flags.trace else SAMPLE)
    described = traffic.traffic_given(flags)
    if not (flags.first_token_ms and flags.gap_ms and (targets := described.targets)):
        raise OptionError(
            "give the targets: --first-token-ms for the p95, and --gap-ms for the p99"
        )
    workload, *others = described.workloads(flags.seed)
    if others or flags.concurrency:
        raise OptionError("plan takes one workload, and finds the concurrency by itself")
    demand = workload.rate
    if not flags.requests and len(workload.requests) > SAMPLE:
        log.info("planning on the trace's first %d requests; --requests takes more", SAMPLE)
        workload = replace(workload, requests=workload.requests[:SAMPLE])
    profile = traffic.profile(flags)
    if profile.warning:
        log.warning("%s", profile.warning)
    capacity = Planner(workload, profile, targets, flags.headroom).plan(engine_given(flags))

    options = {"weights": profile.weights, "threads": profile.threads} | capacity.options
    if profile.kv_cache_dtype != "auto":
        options["kv_cache_dtype"] = profile.kv_cache_dtype
    words = [word for name, value in options.items() for word in _spelled(name, value)]
    command = shlex.join(["chairlift", "serve", profile.model, *words]) if capacity.rate else None
    replicas = math.ceil(demand / capacity.rate) if demand and capacity.rate else None
    if flags.json:
        found = {"demand": demand, "replicas": replicas, "command": command}
        print(json.dumps(asdict(capacity) | found | {"warning": profile.warning}))
    elif capacity.obstacle:
        print(f"The targets cannot be met: {capacity.obstacle}.")
        print("Raise them, or profile more threads, smaller weights, or a smaller model.")
    else:
        wait, gap = (capacity.figures[key] for key in ("first_token_p95_ms", "gap_p99_ms"))
        print(f"One machine sustains {capacity.rate:.3g} requests/s.")
        print("Expect {:.3g} to {:.3g}, as its speed varies.".format(*capacity.rate_range))
        print(f"At that rate: first token p95 {wait:.0f} ms, gap p99 {gap:.0f} ms.")
        if demand:
            print(f"Machines needed for {demand:.3g} requests/s: {replicas}.")
        print(f"\n{command}")
    if flags.plot and capacity.curve:
        chart(flags.plot, capacity.curve, "rate", [], CHARTED)
    return 1 if capacity.obstacle else 0


def _spelled(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [] if value is None else [flag(name), str(value)]
