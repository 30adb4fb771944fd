"""`chairlift simulate`."""

import argparse
import json
import logging
from shutil import get_terminal_size
from typing import Any

from chairlift.cli import traffic
from chairlift.cli.flags import Flags, Parser, add_engine, add_json, engine_given, listed, number
from chairlift.cli.output import table
from chairlift.cli.report import show
from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.scheduling.client import WEIGHTS, Client
from chairlift.scheduling.pacing import THROUGHPUT_BUDGET
from chairlift.simulate.plots import check_plot
from chairlift.simulate.report import CHARTED, FIGURES, Report
from chairlift.simulate.run import simulate_range
from chairlift.simulate.textbook import Comparison, compare_chunking, compare_policies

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
        "--prompts", type=listed(number(int, 1)), help="prompt lengths, to see chunks"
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
    if (flags.lengths, flags.arrivals, flags.prompts) == (None, None, None):
        return _on_a_profile(flags)
    comparison = _at_equal_cost(flags)
    print(json.dumps(comparison.figures) if flags.json else comparison.text)
    return 0


def _at_equal_cost(flags: Flags) -> Comparison:
    changed = {
        name for name, value in vars(flags).items() if value not in (flags.default_of(name), False)
    }
    usable = {"lengths", "arrivals", "slots", "policy", "json", "run"}
    if flags.prompts:
        usable |= {"prompts", "prefill_budget"}
    if not flags.lengths or changed - usable:
        raise OptionError(
            "equal-cost tables take --lengths, and beside it only --arrivals, --slots, --policy, "
            "--json, and --prompts with its --prefill-budget"
        )
    options, width = EngineOptions.resolve(engine_given(flags)), get_terminal_size().columns
    if not flags.prompts:
        return compare_policies(flags.lengths, flags.arrivals, options.slots, width, options.policy)
    budget = options.prefill_budget or THROUGHPUT_BUDGET
    return compare_chunking(
        flags.lengths, flags.arrivals, flags.prompts, options.slots, budget, width, options.policy
    )


def _on_a_profile(flags: Flags) -> int:
    check_plot(flags.plot)
    described = traffic.traffic_given(flags)
    workloads = described.workloads(flags.seed)
    if flags.clients:
        workloads = [workload.dealt(flags.clients) for workload in workloads]
    runs = [(w, v) for w in workloads for v in traffic.variations(flags)]
    if flags.record and len(runs) > 1:
        raise OptionError("--record holds one run: leave out --compare, and name one workload")
    each = [EngineOptions.resolve(w.options(engine_given(flags) | v)) for w, v in runs]
    profile, rows = traffic.profile(flags), list[dict[str, Any]]()
    for (workload, varied), options in zip(runs, each, strict=True):
        figures = simulate_range(workload, profile, options, described.targets)
        rows.append({"workload": workload.name} | varied | figures)
    if failed := max(row["failed"] for row in rows):
        log.warning("%d prompts do not fit in the context: see --length-scale", failed)
    labels = ["workload", *dict(flags.compare)]
    status = show(Report(rows, labels, FIGURES, CHARTED), flags)
    clients = [{k: row[k] for k in labels} | one for row in rows for one in row.get("clients", ())]
    if clients and not flags.json:
        columns = {label: label.replace("_", " ") for label in labels} | _CLIENT_FIGURES
        print(f"\n{table(clients, columns)}")
    return status


def _client(text: str) -> Client:
    name, _, weight = text.partition("=")
    if not name:
        raise argparse.ArgumentTypeError("write it as ann=3,bob")
    return Client(name, number(float, *WEIGHTS)(weight or "1"))
