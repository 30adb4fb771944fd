"""Run the scheduler with no model."""

import json
import shutil

from chairlift.cli.flags import Flags, Parser, add_engine, add_json, engine_given, listed, number
from chairlift.config import EngineOptions


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--lengths", required=True, type=listed(number(int, 1)), help="output lengths, as 2,1,2"
    )
    parser.add_argument("--arrivals", type=listed(number(int, 0)), help="the step of each arrival")
    add_json(parser)
    add_engine(parser, ["slots"])


def run(flags: Flags) -> int:
    from chairlift.simulate.equal_cost import schedule
    from chairlift.simulate.table import MAX_COLUMNS, letter, slot_table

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
            for request, (slot, steps) in enumerate(made.seats)
            for step in range(steps.start, min(steps.stop, MAX_COLUMNS))
        }
        width = shutil.get_terminal_size().columns
        print(f"{policy}\n{slot_table(cells, slots, range(figures['iterations']), width)}")
        print(
            "{iterations} iterations, {active} / {capacity} active, utilization {utilization:.1%}, "
            "finish {finish}\n".format(**figures)
        )
    return 0
