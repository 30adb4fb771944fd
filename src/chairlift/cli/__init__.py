"""The `chairlift` command: parse, call, print.

Each command is a module with `add_flags` and `run`, and only the one that runs is imported.
"""

import logging
import os
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from chairlift import machine
from chairlift.cli.flags import Flags, Parser, engine_value
from chairlift.config import ENGINE_OPTIONS
from chairlift.environment import check_environment
from chairlift.errors import ChairliftError
from chairlift.files.paths import check_outputs
from chairlift.server.settings import SERVER_OPTIONS

COMMANDS = {
    "generate": "Run prompts through a model, batched continuously.",
    "chat": "Talk to a model in the terminal.",
    "serve": "Serve models through OpenAI's, Anthropic's and Ollama's HTTP interfaces.",
    "batch": "Answer, label or embed every row of a file. Run the same command again to resume.",
    "check": "Try a model on easy tasks, and tell faults of the engine from the model's mistakes.",
    "simulate": "Run the real scheduler with no model: on equal-cost steps, or on a cost profile.",
    "plan": "Find the rate that a machine sustains within latency targets, and how many it takes.",
    "timeline": "Draw schedule records: as a table, a picture or a Chrome trace.",
    "bench": "Measure speed, latency and quality on this machine.",
    "list": "List the downloaded models, with their sizes.",
    "pull": "Download a model from Hugging Face.",
    "rm": "Remove a model's download and its packed weights.",
    "cache": "List or clear the packed weights, costs and prefixes on disk.",
}
_MODULES = {"list": "ls"}  # a module called list would hide the built-in here


def build_parser(chosen: Collection[str] = tuple(COMMANDS)) -> Parser:
    """It lists every command, and knows the flags of the chosen ones."""
    parser = Parser(prog="chairlift", description="Continuous batching of language models on CPUs.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in chosen:
            module = import_module(f"chairlift.cli.{_MODULES.get(name, name)}")
            command.set_defaults(run=module.run)
            module.add_flags(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    began = time.perf_counter()
    words = sys.argv[1:] if arguments is None else arguments
    with (
        machine.without_collections() if arguments is None else nullcontext()
    ):  # a caller's are its own
        parser = build_parser([word for word in words if word in COMMANDS][:1])
    flags = parser.parse_args(words)
    if "began" in flags:  # a command that reports its whole time, with its imports
        flags.began = began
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
        check_environment(SERVER_OPTIONS)
        _check_paths(flags)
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


def _check_paths(flags: Flags) -> None:
    def paths(*names: str) -> list[Path]:
        values = (
            engine_value(flags, name) if name in ENGINE_OPTIONS else getattr(flags, name)
            for name in names
            if name in flags
        )
        return [Path(value) for value in values if isinstance(value, str | Path)]

    read = paths("input", "file", "text", "trace", "profile", "schema", "model", "draft_model")
    read += [*paths("labels", "examples"), *getattr(flags, "records", [])]
    manifests = [Path(f"{path}.job") for path in paths("output")]
    check_outputs(paths("output", "plot", "record", "save_profile") + manifests, read)
