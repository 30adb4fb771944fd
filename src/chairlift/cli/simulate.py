"""Run the real scheduler with no model: on equal-cost steps, or on a cost profile."""

import argparse
import json
import logging
import shutil
from typing import Any

from chairlift.cli import traffic
from chairlift.cli.flags import Flags, Parser, add_engine, add_json, engine_given, listed, number
from chairlift.cli.output import table
from chairlift.cli.report import Report
from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.scheduling.client import WEIGHTS, Client

log = logging.getLogger("chairlift")

_CLIENT_FIGURES = {
    "client": "client",
    "weight": "weight",
    "share": "share",
    "requests": "requests",
    "first_token_p50_ms": "first token p50, ms",
    "first_token_max_ms": "max",
    "gap_max_ms": "gap max, ms",
}


def add_flags(parser: Parser) -> None:
    group = parser.add_argument_group("equal-cost tables")
    group.add_argument("--lengths", type=listed(number(int, 1)), help="output lengths, as 2,1,2")
    group.add_argument("--arrivals", type=listed(number(int, 0)), help="the step of each arrival")
    traffic.add_traffic(parser)
    parser.add_argument(
        "--clients",
        type=listed(_client),
        metavar="NAME[=WEIGHT],...",
        help="who sends the requests, in turn",
    )
    traffic.add_profile(parser)
    traffic.add_compare(parser)
    traffic.add_seed_and_plot(parser)
    add_json(parser)
    add_engine(parser, traffic.SIMULATED)
    parser.set_defaults(default_of=parser.get_default)


def run(flags: Flags) -> int:
    from chairlift.simulate.plots import check_plot
    from chairlift.simulate.run import simulate_range

    if flags.lengths is not None or flags.arrivals is not None:
        return _equal_cost(flags)
    check_plot(flags.plot)
    workloads = [w.dealt(flags.clients) if flags.clients else w for w in traffic.workloads(flags)]
    runs = [(w, v) for w in workloads for v in traffic.variations(flags)]
    if flags.record and len(runs) > 1:
        raise OptionError("--record holds one run: leave out --compare, and name one workload")
    each = [EngineOptions.resolve(engine_given(flags) | varied) for _, varied in runs]
    profile, rows = traffic.profile(flags), list[dict[str, Any]]()
    for (workload, varied), options in zip(runs, each, strict=True):
        figures = simulate_range(workload, profile, options, traffic.targets(flags))
        rows.append({"workload": workload.name} | varied | figures)
    if rows[0]["failed"]:
        log.warning("%d prompts do not fit in the context: see --length-scale", rows[0]["failed"])
    labels = ["workload", *dict(flags.compare)]
    status = Report(rows, labels, traffic.FIGURES, traffic.CHARTED).show(flags)
    clients = [{k: row[k] for k in labels} | own for row in rows for own in row.get("clients", ())]
    if clients and not flags.json:
        columns = {label: label.replace("_", " ") for label in labels} | _CLIENT_FIGURES
        print(f"\n{table(clients, columns)}")
    return status


def _client(text: str) -> Client:
    name, _, weight = text.partition("=")
    if not name:
        raise argparse.ArgumentTypeError("write it as ann=3,bob")
    return Client(name, number(float, *WEIGHTS)(weight or "1"))


def _equal_cost(flags: Flags) -> int:
    from chairlift.simulate.equal_cost import schedule
    from chairlift.simulate.table import MAX_COLUMNS, letter, slot_table

    changed = {
        name for name, value in vars(flags).items() if value not in (flags.default_of(name), False)
    }
    if not flags.lengths or changed - {"lengths", "arrivals", "slots", "json", "run"}:
        raise OptionError(
            "equal-cost tables take --lengths, and beside it only --arrivals, --slots and --json"
        )
    slots = EngineOptions.resolve(engine_given(flags)).slots
    schedules = {
        p: schedule(p, flags.lengths, flags.arrivals, slots) for p in ("static", "continuous")
    }
    if flags.json:
        print(json.dumps({policy: made.figures() for policy, made in schedules.items()}))
        return 0
    for policy, made in schedules.items():
        figures = made.figures()
        cells = {
            (slot, step): letter(request)
            for request, (slot, steps) in enumerate(made.placements)
            for step in range(steps.start, min(steps.stop, MAX_COLUMNS))
        }
        width = shutil.get_terminal_size().columns
        print(f"{policy}\n{slot_table(cells, slots, range(figures['iterations']), width)}")
        print(
            "{iterations} iterations, {active} / {capacity} active, utilization {utilization:.1%}, "
            "finish {finish}\n".format(**figures)
        )
    return 0
