"""The flags that describe traffic and its targets, shared by simulate, plan and bench."""

import argparse
import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chairlift.cli.flags import Flags, Parser, flag, listed, number
from chairlift.config import SPECS, EngineOptions, default_model
from chairlift.errors import OptionError

if TYPE_CHECKING:
    from chairlift.engine.profile import Profile
    from chairlift.simulate.traffic import Targets
    from chairlift.simulate.workload import Workload

WORKLOADS = ("single", "chat", "documents", "shared-prefix", "stall", "stall-7000")
_FIXED_BY_PROFILE = ("weights", "kv_cache_dtype", "backend", "isa", "threads", "revision")
_NEED_A_MODEL = (
    "speculate",
    "draft_model",
    "lora",
    "save_profile",
    "cache_dir",
    "prefix_cache_dir",
    "control_tokens_in_messages",
)
SIMULATED = tuple(name for name in SPECS if name not in _NEED_A_MODEL)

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


def add_traffic(parser: Parser) -> None:
    group = parser.add_argument_group("traffic: a trace, named workloads, or --input and --output")
    add, scale = group.add_argument, number(float, 1e-9)
    add("--trace", type=Path, metavar="FILE", help="Azure, Mooncake, BurstGPT, a table or a record")
    add("--workload", type=listed(_workload), metavar="NAME,...", help=", ".join(WORKLOADS))
    add("--input", type=_span, metavar="N[-M]", help="prompt lengths, drawn uniformly")
    add("--output", type=_span, metavar="N[-M]", help="output lengths, drawn uniformly")
    add(
        "--requests",
        type=number(int, 1, 10**7),
        metavar="N",
        help="how many; of a trace, the first",
    )
    add(
        "--rate",
        type=scale,
        metavar="N",
        help="requests a second: Poisson, or a trace's own bursts",
    )
    add("--concurrency", type=number(int, 1), metavar="N", help="most requests in flight")
    add(
        "--time-scale",
        type=number(float, 0),
        default=1.0,
        metavar="X",
        help="multiplies arrival times",
    )
    add(
        "--length-scale",
        type=number(float, 1e-9, 1000),
        default=1.0,
        metavar="X",
        help="multiplies lengths",
    )
    add("--first-token-ms", type=scale, metavar="N", help="target for the time to the first token")
    add("--gap-ms", type=scale, metavar="N", help="target for the gaps between tokens")


def add_seed_and_plot(parser: Parser) -> None:
    parser.add_argument("--seed", type=number(int, 0), default=0, metavar="N", help="(default: 0)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a .png or .svg")


def add_compare(parser: Parser) -> None:
    parser.add_argument(
        "--compare",
        action="append",
        default=[],
        type=_comparison,
        metavar="OPTION=A,B",
        help="run once for each value of an engine option; repeatable",
    )


def add_profile(parser: Parser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--profile", type=Path, metavar="FILE", help="from `chairlift bench profile`"
    )
    source.add_argument(
        "--model", default=default_model(), help="measure a profile of this model first"
    )


def workloads(flags: Flags) -> list["Workload"]:
    from chairlift.simulate.traces import read_trace
    from chairlift.simulate.workload import named, synthetic

    if sum(map(bool, (flags.trace, flags.workload, flags.input or flags.output))) > 1:
        raise OptionError("give only one of --trace, --workload, and --input with --output")
    if flags.trace:
        trace = read_trace(flags.trace, flags.seed)
        made = [replace(trace, requests=trace.requests[: flags.requests])]
    elif flags.input or flags.output or (flags.rate and not flags.workload):
        inputs, outputs = flags.input or (32, 128), flags.output or (16, 128)
        made = [synthetic(flags.requests or 100, inputs, outputs, flags.seed)]
    else:
        made = [named(name, flags.seed, flags.requests) for name in flags.workload or ["chat"]]
    if flags.rate and flags.time_scale != 1:
        raise OptionError("give either --rate or --time-scale")
    made = [workload.scaled(flags.time_scale, flags.length_scale) for workload in made]
    made = [workload.at_rate(flags.rate) if flags.rate else workload for workload in made]
    return [replace(w, concurrency=flags.concurrency or w.concurrency) for w in made]


def targets(flags: Flags) -> "Targets | None":
    from chairlift.simulate.traffic import Targets

    given = flags.first_token_ms or flags.gap_ms
    return Targets(flags.first_token_ms or math.inf, flags.gap_ms or math.inf) if given else None


def variations(flags: Flags) -> list[dict[str, Any]]:
    compared = dict(flags.compare)
    return [dict(zip(compared, values, strict=True)) for values in product(*compared.values())]


def profile(flags: Flags) -> "Profile":
    from chairlift.engine.profile import Profile

    fixed = {name: value for name in _FIXED_BY_PROFILE if (value := getattr(flags, name))}
    for name, _ in getattr(flags, "compare", ()):
        if name in (*_NEED_A_MODEL, *_FIXED_BY_PROFILE):
            raise OptionError(f"a simulation cannot vary {name}")
    if flags.profile:
        for name in fixed:
            raise OptionError(f"{flag(name)} is part of the profile: measure another one with it")
        return Profile.load(flags.profile)
    from chairlift.bench.profiling import measure_profile
    from chairlift.models.model import load_model

    options = replace(EngineOptions.resolve(fixed), record=None)
    (model := load_model(flags.model, revision=options.revision)).require("generate")
    return measure_profile(model, options)


def _workload(name: str) -> str:
    if name.lower() not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(WORKLOADS)}")
    return name.lower()


def _span(text: str) -> tuple[int, int]:
    ends = [number(int, 1, 2**24)(end) for end in text.split("-", 1)]
    return min(ends), max(ends)


def _comparison(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    name = name.replace("-", "_")
    if not values:
        raise argparse.ArgumentTypeError("write it as policy=static,continuous")
    if name not in SPECS:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(SPECS)}")
    try:
        return name, [SPECS[name].parse(name, value) for value in values.split(",")]
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
