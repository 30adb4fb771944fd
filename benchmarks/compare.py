"""Runs chairlift, llama.cpp and OpenVINO GenAI in alternation, and stores the figures and a chart.

To set the peers up, with the models in one folder:

1. Build llama.cpp's llama-server with GGML_NATIVE on. Convert the model to bf16.gguf, and quantise
   that to Q8_0.gguf, Q4_0.gguf and Q4_K_M.gguf.
2. Install openvino-genai, optimum-intel and nncf in an environment of their own, with telemetry
   off. Run `optimum-cli export openvino --task text-generation-with-past --weight-format int8`
   into openvino-int8. For other cases, likewise openvino-fp16 and openvino-int4 (--group-size 64).

Every run is a fresh process. A peer's setting that the first round finds far behind the best peer
is not run again. `start_s` is a second start: chairlift has packed its weights before, as the peers
have had theirs converted.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from operator import truediv
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tables import ratio_range

from chairlift import machine
from chairlift.bench.drivers import Remote, play
from chairlift.bench.experiment import Row, environment, medians
from chairlift.cli.output import table
from chairlift.config import DEFAULT_MODEL
from chairlift.errors import OptionError
from chairlift.simulate.plots import figure
from chairlift.simulate.workload import Workload, named, synthetic

SAME_FILE = {tag: f"{tag}.gguf" for tag in ("Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS")}  # for both engines
FILES = {
    "llama.cpp": SAME_FILE
    | dict.fromkeys(("auto", "int8"), "Q8_0.gguf")
    | {"bf16": "bf16.gguf", "int4": "Q4_0.gguf"},
    "llama.cpp Q4_0": {"auto": "Q4_0.gguf"},
    "llama.cpp K": {"int4": "Q4_K_M.gguf"},
    "OpenVINO": dict.fromkeys(("auto", "int8"), "openvino-int8")
    | {"bf16": "openvino-fp16", "int4": "openvino-int4"},
}
COLOURS = {"chairlift": "#1f6feb", "OpenVINO": "#8c959f", "llama.cpp": "#c9ced4"}
FIRST_STARTS: dict[Path, float] = {}  # seconds, by the cache folder that each one filled
FAR_BEHIND = 0.8
WARM_UP = synthetic(4, (16, 16), (4, 4), seed=999)


class Side(NamedTuple):
    workload: str
    engine: str
    weights: str


@contextmanager
def process(command: list, **pipes: object) -> Iterator[subprocess.Popen]:
    quiet = os.environ | {"CI": "true", "DO_NOT_TRACK": "1"}  # no telemetry from the peers
    with subprocess.Popen(
        list(map(str, command)), env=quiet, stderr=subprocess.DEVNULL, **pipes
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def peak_megabytes(child: subprocess.Popen) -> float:
    return (
        int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())[1]) / 1024
    )


def server_command(side: Side, workload: Workload, flags: argparse.Namespace) -> list:
    if side.engine not in FILES:
        python = flags.baseline_python if side.engine == "baseline" else sys.executable
        model = [flags.model, "--weights", "int8" if side.engine == "baseline" else side.weights]
        if side.weights in SAME_FILE:
            model = [flags.models / SAME_FILE[side.weights]]
        options = ["--threads", flags.threads, "--speculate", "off", "--max-gap-ms", flags.gap]
        return [python, "-m", "chairlift", "serve", *model, *options, "--isa", flags.isa]
    # One slot is llama.cpp's only way to compute a cold shared prefix once.
    slots = (
        1 if workload.name == "shared-prefix" else workload.concurrency or len(workload.requests)
    )
    context = slots * 256 * -(-max(r.input + r.output + 8 for r in workload.requests) // 256)
    model = flags.models / FILES[side.engine][side.weights]
    options = f"-t {flags.threads} -np {slots} -c {context} -no-kvu -fa on --cache-ram 0".split()
    return [flags.llama_server, "-m", model, *options, "--host", "127.0.0.1", "--offline"]


def over_http(side: Side, workload: Workload, flags: argparse.Namespace) -> Row:
    if side.engine in FILES:
        return one_server(side, workload, flags)
    folder = Path(flags.caches, f"{side.engine}-{side.weights}")
    if folder not in FIRST_STARTS:
        first = one_server(side, workload, flags, "--cache-dir", folder, only_start=True)
        FIRST_STARTS[folder] = first["start_s"]
    row = one_server(side, workload, flags, "--cache-dir", folder)
    return row | {"first_start_s": FIRST_STARTS[folder]}


def one_server(
    side: Side, workload: Workload, flags: argparse.Namespace, *more: str, only_start: bool = False
) -> Row:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    began = time.perf_counter()
    with process(
        [*server_command(side, workload, flags), *more, "--port", port], stdout=subprocess.DEVNULL
    ) as child:
        while True:
            if child.poll() is not None or time.perf_counter() - began > 300:
                raise SystemExit(f"{side} did not start")
            try:
                server = Remote(f"http://127.0.0.1:{port}")
                if not play(synthetic(1, (8, 8), (1, 1)), server).errors:
                    break
            except OptionError:
                time.sleep(0.01)
        start = time.perf_counter() - began
        if only_start:
            child.terminate()  # which lets it finish writing
            child.wait()
            os.sync()  # or the disk would be busy with that during the run
            return {"start_s": start}
        play(WARM_UP, server)
        traffic = play(workload, server)
        if traffic.errors:
            raise SystemExit(f"{side}: {traffic.errors}")
        return traffic.figures() | {"start_s": start, "peak_mb": peak_megabytes(child)}


def openvino(side: Side, workload: Workload, flags: argparse.Namespace) -> Row:
    def listed(work: Workload) -> list:
        return [(work.prompt(i, 32000), request.output) for i, request in enumerate(work.requests)]

    job = {
        "model": str(flags.models / FILES[side.engine][side.weights]),
        "threads": flags.threads,
        "budget": 256 if workload.name == "chat" else 512,
        "prefix_cache": workload.name == "shared-prefix",
        "concurrency": workload.concurrency or len(workload.requests),
        "warm_up": listed(WARM_UP),
        "requests": listed(workload),
    }
    command = [flags.openvino_python, Path(__file__).with_name("openvino_driver.py")]
    began = time.perf_counter()
    with process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        print(json.dumps(job), file=child.stdin, flush=True)
        if not child.stdout.readline():
            raise SystemExit(f"{side} did not start")
        start = time.perf_counter() - began
        return json.loads(child.stdout.readline()) | {
            "start_s": start,
            "peak_mb": peak_megabytes(child),
        }


def worth_repeating(side: Side, runs: dict[Side, list[Row]]) -> bool:
    rivals = [s for s in runs if s.engine in FILES and s.workload == side.workload]
    rivals = [s for s in rivals if s.weights == side.weights]
    speed = {s: runs[s][0]["output_tokens_per_s"] for s in rivals}
    return side not in speed or speed[side] >= FAR_BEHIND * max(speed.values())


def has_model(engine: str, weights: str, folder: Path) -> bool:
    return engine not in FILES or (folder / FILES[engine].get(weights, "none")).exists()


def side_by_side(sides: list[Row]) -> list[Row]:
    """A row for each workload and precision, with every engine's output tokens a second.

    A ratio is the median of each round's own, since a machine's speed drifts between rounds.
    """
    cases: dict[tuple[str, str], dict[str, list[float]]] = {}
    for side in sides:
        speeds = [run["output_tokens_per_s"] for run in side["runs"]]
        cases.setdefault((side["workload"], side["weights"]), {})[side["engine"]] = speeds
    rows = []
    for (workload, weights), case in cases.items():
        row = {"workload": workload, "weights": weights}
        row |= {engine: median(speeds) for engine, speeds in case.items()}
        ratios = {name: list(map(truediv, case["chairlift"], case[name])) for name in case}
        if peers := [each for engine, each in ratios.items() if engine in FILES]:
            closest = min(peers, key=median)
            row |= {"against_peers": median(closest), "range": ratio_range(closest)}
        if "baseline" in case:
            row["against_baseline"] = median(ratios["baseline"])
        rows.append(row)
    return rows


def draw(rows: list[Row], path: Path) -> None:
    names = list(dict.fromkeys(row["workload"] for row in rows))
    made, panels = figure(1, len(names), 2.6 * len(names), 2.6)
    for panel, name in zip(panels, names, strict=True):
        own = [
            row for row in rows if row["workload"] == name and row["weights"] in ("auto", "int8")
        ]
        own = [row for row in own if row["engine"] in COLOURS]
        speeds = [row["output_tokens_per_s"] for row in own]
        engines = [row["engine"] for row in own]
        bars = panel.bar(engines, speeds, color=[COLOURS[engine] for engine in engines])
        panel.bar_label(bars, fmt="%.3g")
        panel.set(title=name, yticks=[], ymargin=0.12)
        panel.tick_params(labelsize=9)
        panel.spines["left"].set_visible(False)
    made.suptitle("Output tokens/s, with weights of a byte each", x=0.01, ha="left", weight="bold")
    made.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--models", type=Path, required=True, help="the folder of converted models")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--openvino-python", type=Path)
    parser.add_argument("--baseline-python", type=Path, help="has another release, to run at int8")
    parser.add_argument("--isa", default="auto", help="for both releases")
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument("--gap", type=float, default=0, help="chairlift's target, in ms")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, required=True, help="writes OUT.json and OUT.png")
    usual = ["single:auto,int4,Q4_K_M", "chat:auto,Q4_K_M", "documents:auto", "shared-prefix:auto"]
    parser.add_argument("cases", nargs="*", default=usual, metavar="WORKLOAD:WEIGHTS,...")
    flags = parser.parse_args()

    installed = {
        "chairlift": True,
        "baseline": flags.baseline_python,
        "OpenVINO": flags.openvino_python,
        "llama.cpp Q4_0": flags.llama_server,
        "llama.cpp K": flags.llama_server,
        "llama.cpp": flags.llama_server,
    }
    runs: dict[Side, list[Row]] = {
        Side(name, engine, weights): []
        for name, _, kinds in (case.partition(":") for case in flags.cases)
        for weights in kinds.split(",")
        for engine, present in installed.items()
        if present and has_model(engine, weights, flags.models)
    }
    caches = tempfile.TemporaryDirectory(dir=flags.models)
    flags.caches = caches.name
    for turn in range(flags.rounds):
        sides = [side for side in runs if not turn or worth_repeating(side, runs)]
        for side in reversed(sides) if turn % 2 else sides:
            run = openvino if side.engine == "OpenVINO" else over_http
            runs[side].append(run(side, named(side.workload, seed=turn), flags))
            print(*side, f"{runs[side][-1]['output_tokens_per_s']:.1f}", file=sys.stderr)
    caches.cleanup()

    sides = [side._asdict() | medians(own) | {"runs": own} for side, own in runs.items()]
    result = {"environment": environment(), "rows": side_by_side(sides), "sides": sides}
    result["options"] = {name: getattr(flags, name) for name in ("threads", "isa", "gap", "rounds")}
    Path(f"{flags.out}.json").write_text(json.dumps(result) + "\n")
    print(table(result["rows"]))
    if any(side.weights in ("auto", "int8") for side in runs):
        draw(sides, Path(f"{flags.out}.png"))


if __name__ == "__main__":
    main()
