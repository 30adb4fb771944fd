"""The `chairlift` command: parse, call, print. Commands import what they need when they run."""

import logging
import os
import sys
from collections.abc import Sequence

from chairlift.cli import (
    batch,
    bench,
    cache,
    chat,
    check,
    generate,
    plan,
    serve,
    simulate,
    timeline,
)
from chairlift.cli.flags import Parser
from chairlift.cli.paths import check_paths
from chairlift.engine.environment import check_environment
from chairlift.errors import ChairliftError

COMMANDS = (generate, chat, serve, batch, check, simulate, plan, timeline, bench, cache)


def build_parser() -> Parser:
    parser = Parser(prog="chairlift", description="Continuous batching of language models on CPUs.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        own.set_defaults(run=command.run)
        command.add_flags(own)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    flags = parser.parse_args(arguments)
    if flags.version:
        from importlib.metadata import version

        print(f"chairlift {version('chairlift')}")
        return 0
    if "run" not in flags:
        parser.print_help()
        return 0
    logging.basicConfig(format="%(message)s")
    logging.getLogger("chairlift").setLevel(logging.INFO)
    try:
        check_environment(serve.VARIABLES)
        check_paths(flags)
        status = flags.run(flags)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ChairliftError, OSError) as error:
        print(f"chairlift: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("chairlift: interrupted", file=sys.stderr)
        return 130
