"""Run the real scheduler with no model: on equal-cost steps, or on a cost profile."""

import argparse
import logging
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
    group.add_argument(
        "--prompts", type=listed(number(int, 1)), help="their lengths, to see chunks"
    )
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

    if (flags.lengths, flags.arrivals, flags.prompts) != (None, None, None):
        from chairlift.cli import slot_tables

        return slot_tables.run(flags)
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
