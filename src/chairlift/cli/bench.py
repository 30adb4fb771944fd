"""`chairlift bench`."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path

from chairlift.bench import parts, studies
from chairlift.bench.drivers import Remote
from chairlift.cli import traffic
from chairlift.cli.flags import (
    MODEL_HELP,
    Flags,
    Parser,
    add_engine,
    add_json,
    engine_given,
    number,
)
from chairlift.cli.report import show
from chairlift.config import ENGINE_OPTIONS
from chairlift.errors import OptionError
from chairlift.files.text import read_text
from chairlift.simulate.plots import check_plot
from chairlift.simulate.report import Report

_HARDWARE = ("isa", "threads")
_PRECISION = ("weights", "kv_cache_dtype")


def add_flags(parser: Parser) -> None:
    commands = parser.add_subparsers(title="parts", metavar="PART", required=True)

    def add(part: Callable[..., Report], options: Collection[str], repeat: int = 1) -> Parser:
        name = part.__name__.replace("_", "-")
        command = commands.add_parser(name, help=part.__doc__, description=part.__doc__)
        command.set_defaults(part=part)
        command.add_argument("--model", help=MODEL_HELP)
        if repeat:
            text = "alternating runs to take medians of (default: %(default)s)"
            command.add_argument(
                "--repeat", type=number(int, 1), default=repeat, metavar="N", help=text
            )
        traffic.add_seed_and_plot(command)
        add_json(command)
        add_engine(command, [*options, "revision"])
        return command

    def all_but(*varied: str) -> list[str]:
        return [name for name in ENGINE_OPTIONS if name not in (*varied, "record", "save_profile")]

    serve = add(parts.serve, ENGINE_OPTIONS)
    serve.add_argument("--url", help="an OpenAI-compatible server, instead of a local engine")
    serve.add_argument(
        "--vocabulary",
        type=number(int, 2),
        default=32000,
        metavar="N",
        help="with --url, prompts use ids below this",
    )
    serve.add_argument("--temperature", type=float, default=0.0, metavar="N", help="(default: 0)")
    serve.add_argument("--top-p", type=float, default=1.0, metavar="N", help="(default: 1)")
    traffic.add_traffic(serve)
    traffic.add_compare(serve)
    add(parts.chunked_prefill, all_but("policy", "prefill_budget", "max_gap_ms"), repeat=4)
    add(studies.policies, all_but("policy", "max_gap_ms"))
    add(studies.gaps, all_but("policy", "prefill_budget"))
    add(studies.preemption, all_but("preemption"))
    add(studies.speculation, all_but("speculate"), repeat=3)
    add(parts.limits, [*_HARDWARE, "weights"], repeat=3)
    add(parts.ops, [*_HARDWARE, *_PRECISION], repeat=7)
    quality = add(parts.quality, [*_HARDWARE, *_PRECISION], repeat=0)
    quality.add_argument("text", metavar="FILE", help="the text to predict")
    quality.add_argument(
        "--tokens", type=number(int, 1), default=8192, metavar="N", help="(default: 8192)"
    )
    profile = add(parts.profile, [*_HARDWARE, *_PRECISION, "backend"], repeat=0)
    profile.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")


def run(flags: Flags) -> int:
    check_plot(flags.plot)
    log = logging.getLogger("chairlift")
    log.addFilter(once := _first_time())
    try:
        return show(_measure(flags), flags)
    finally:
        log.removeFilter(once)


def _measure(flags: Flags) -> Report:
    setup = parts.Setup(flags.model, engine_given(flags), flags.seed, getattr(flags, "repeat", 1))
    match flags.part:
        case parts.serve:
            return _serve(setup, flags)
        case parts.quality:
            return parts.quality(setup, read_text(flags.text), flags.tokens)
        case parts.profile:
            return parts.profile(setup, flags.output)
    return flags.part(setup)


def _serve(setup: parts.Setup, flags: Flags) -> Report:
    variations = traffic.variations(flags)
    if flags.url and (setup.given or flags.compare):
        raise OptionError("with --url, engine options belong to the server's own command")
    if "revision" in dict(flags.compare):
        raise OptionError("--compare keeps to one model, so it cannot vary revision")
    if flags.record and max(len(variations), len(flags.workload or ()), flags.repeat) > 1:
        raise OptionError("--record holds one run: leave out --compare and --repeat")
    sampling = {"temperature": flags.temperature, "top_p": flags.top_p}
    server = Remote(flags.url, flags.model, flags.vocabulary) if flags.url else None
    return parts.serve(setup, traffic.traffic_given(flags), variations, sampling, server)


def _first_time() -> Callable[[logging.LogRecord], bool]:
    """Every run starts an engine, and its summary is worth reading once."""
    seen: set[str] = set()

    def fresh(record: logging.LogRecord) -> bool:
        before = len(seen)
        seen.add(record.msg if record.levelno < logging.WARNING else record.getMessage())
        return len(seen) > before

    return fresh
