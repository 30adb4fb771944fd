"""The flags that describe traffic and its targets, shared by simulate, plan and bench."""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from chairlift.cli.flags import Flags, Parser, add_options, flag, given, number
from chairlift.config import ENGINE_OPTIONS, default_model
from chairlift.errors import OptionError
from chairlift.loading.profile import Profile
from chairlift.options import options_of
from chairlift.simulate.run import FIXED_BY_PROFILE, NEED_A_MODEL, NOT_SIMULATED
from chairlift.simulate.traffic_options import TrafficOptions

SIMULATED = tuple(name for name in ENGINE_OPTIONS if name not in NEED_A_MODEL)


def add_traffic(parser: Parser) -> None:
    title = "traffic: a trace, named workloads, or --input and --output"
    add_options(parser, title, options_of(TrafficOptions).values())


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


def traffic_given(flags: Flags) -> TrafficOptions:
    return TrafficOptions(**given(flags, options_of(TrafficOptions)))


def variations(flags: Flags) -> list[dict[str, Any]]:
    compared = dict(flags.compare)
    return [dict(zip(compared, values, strict=True)) for values in product(*compared.values())]


def profile(flags: Flags) -> Profile:
    fixed = {name: value for name in FIXED_BY_PROFILE if (value := getattr(flags, name))}
    for name, _ in getattr(flags, "compare", ()):
        if name in NOT_SIMULATED:
            raise OptionError(f"a simulation cannot vary {name}")
    if flags.profile:
        for name in fixed:
            raise OptionError(f"{flag(name)} is part of the profile: measure another one with it")
        return Profile.load(flags.profile)
    from chairlift.bench.parts import Setup  # only now is a model needed
    from chairlift.bench.profiling import measure_profile

    setup = Setup(flags.model, fixed)
    return measure_profile(setup.model, replace(setup.options, record=None))


def _comparison(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    name = name.replace("-", "_")
    if not values:
        raise argparse.ArgumentTypeError("write it as policy=static,continuous")
    if name not in ENGINE_OPTIONS:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(ENGINE_OPTIONS)}")
    try:
        return name, [ENGINE_OPTIONS[name].parse(value) for value in values.split(",")]
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
