"""This checkout's server beside another's: workloads, a short request's first token, and memory.

    python benchmarks/against_commit.py OTHER_CHECKOUT/.venv/bin/python
    python benchmarks/against_commit.py OTHER_CHECKOUT/.venv/bin/python --theirs="--weights int8"

Both servers stay up, and take turns.
"""

import argparse
import asyncio
import shlex
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from compare import WARM_UP, process
from embeddings import post
from soak import Held
from tables import report

from chairlift.bench.drivers import Remote, play
from chairlift.bench.experiment import Row, alternate
from chairlift.config import DEFAULT_MODEL
from chairlift.errors import OptionError
from chairlift.simulate.workload import named

ROUNDS = "chat=8,single=10,documents=4,shared-prefix=6"


class Server(NamedTuple):
    process: psutil.Process
    port: int
    remote: Remote


@contextmanager
def server(python: str, model: str, more: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--speculate", "off", "--max-gap-ms", 0, "--cache-dir", "off", "--port", port]
    with process([python, "-m", "chairlift", "serve", model, *flags, *shlex.split(more)]) as child:
        while child.poll() is None:
            with suppress(OptionError):
                remote = Remote(f"http://127.0.0.1:{port}")
                break
            time.sleep(0.1)
        else:
            raise SystemExit(f"the server of {python} did not start")
        play(WARM_UP, remote)
        yield Server(psutil.Process(child.pid), port, remote)


def first_token(side: Server, turn: int) -> Row:
    body = {"messages": [{"role": "user", "content": f"Hi {turn}"}], "max_tokens": 1}
    time.sleep(0.02)  # so that it finds the server at rest
    began = time.perf_counter()
    asyncio.run(post(side.port, "/v1/chat/completions", iter([body])))
    return {"value": 1000 * (time.perf_counter() - began)}


def measure(sides: list[Server], workloads: str) -> Iterator[Row]:
    def row(figure: str, ours: Row, theirs: Row) -> Row:
        pairs = [
            (a["value"], b["value"]) for a, b in zip(ours["runs"], theirs["runs"], strict=True)
        ]
        values = {"ours": ours["value"], "theirs": theirs["value"], "runs": pairs}
        return {"figure": figure, "ratio": median(a / b for a, b in pairs)} | values

    def memory(side: Server, _: int) -> Row:
        return {"value": Held.by(side.process).memory}

    for name, rounds in (each.split("=") for each in workloads.split(",")):

        def speed(side: Server, turn: int, name: str = name) -> Row:
            traffic = play(named(name, seed=100 * len(name) + turn), side.remote)
            assert not traffic.errors, traffic.errors
            return {"value": traffic.figures()["output_tokens_per_s"]}

        yield row(f"{name}, output tokens/s", *alternate(sides, int(rounds), speed))
        if name == "chat":
            yield row("memory after chat (PSS), MiB", *alternate(sides, 1, memory))
    yield row("a short request's first token, ms", *alternate(sides, 100, first_token))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="that has the other checkout's package")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--ours", default="", help="more flags for this checkout's server")
    parser.add_argument("--theirs", default="", help="more flags for the other's")
    parser.add_argument("--rounds", default=ROUNDS, help="of each workload")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    with ExitStack() as stack:
        commands = (sys.executable, flags.ours), (flags.python, flags.theirs)
        sides = [
            stack.enter_context(server(python, flags.model, more)) for python, more in commands
        ]
        report(list(measure(sides, flags.rounds)), flags.out)


if __name__ == "__main__":
    main()
