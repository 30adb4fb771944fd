"""`chairlift timeline`."""

import json
import math
import shutil
from dataclasses import asdict
from pathlib import Path

from chairlift.cli.flags import Flags, Parser, add_json, number
from chairlift.cli.output import printable
from chairlift.errors import OptionError
from chairlift.simulate.plots import check_plot
from chairlift.simulate.timeline import LEGEND, Timeline, draw, write_chrome_trace


def add_flags(parser: Parser) -> None:
    parser.add_argument("records", nargs="+", type=Path, metavar="RECORD", help="from --record")
    parser.add_argument(
        "-o", "--output", type=Path, help="a .png, an .svg, or a .json for Perfetto"
    )
    parser.add_argument("--start", type=number(float, 0), default=0.0, metavar="SECONDS")
    parser.add_argument("--end", type=number(float, 0), default=math.inf, metavar="SECONDS")
    add_json(parser)


def run(flags: Flags) -> int:
    if flags.start >= flags.end:
        raise OptionError("--start must be before --end")
    timelines = [Timeline(path, flags.start, flags.end) for path in flags.records]
    if flags.output and flags.output.suffix.lower() == ".json":
        write_chrome_trace(timelines, flags.output)
    elif flags.output:
        check_plot(flags.output)
        draw(timelines, flags.output)
    if flags.json:
        print(json.dumps([list(map(asdict, timeline.spans())) for timeline in timelines]))
    elif not flags.output:
        width = shutil.get_terminal_size().columns
        print(printable("\n\n".join([*(timeline.table(width) for timeline in timelines), LEGEND])))
    return 0
