"""What `chairlift bench` leaves out, each as a small study of its own.

python benchmarks/studies.py draft --prompts MT_BENCH_QUESTIONS.jsonl
python benchmarks/studies.py kv|gap|mapped|lora|restart
python benchmarks/studies.py large --model FOLDER
"""

import argparse
import json
import os
import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tables import report

from chairlift.bench.drivers import Local
from chairlift.bench.experiment import Case, Row, alternate, run_on
from chairlift.config import DEFAULT_MODEL, EngineOptions
from chairlift.loading.loader import load
from chairlift.models.model import load_model
from chairlift.simulate.workload import Arrival, Workload, named, synthetic

LARGE, SMALL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))


def engine(model: str = DEFAULT_MODEL, **options: object) -> closing[Local]:
    resolved = EngineOptions(**{"speculate": "off", "max_gap_ms": 0} | options)
    return closing(Local(load(load_model(model), resolved, serving=True)))


def draft(flags: argparse.Namespace) -> Iterator[Row]:
    """The first question of each category, one at a time, and up to 96 tokens of its answer."""
    with ExitStack() as stack:
        sides = {
            "off": stack.enter_context(engine(LARGE)),
            "draft": stack.enter_context(engine(LARGE, speculate="auto", draft_model=SMALL)),
        }
        model, questions = sides["off"].loaded.model, []
        for line in flags.prompts.read_text().splitlines()[::10]:
            text = model.template.render(
                [{"role": "user", "content": json.loads(line)["turns"][0]}], {}
            )
            tokens = tuple(model.tokenizer.encode(text, add_special_tokens=False))
            request = Arrival(0.0, len(tokens), 96, text=tokens)
            questions.append(Workload("", [request], ignore_eos=False))
        for name, workloads, temperature in [
            ("greedy", questions, 0.0),
            ("temperature 0.7", questions, 0.7),
            ("chat", [named("chat", seed, 16) for seed in range(3)], 0.0),
        ]:

            def run(side: Local, turn: int, workloads=workloads, temperature=temperature) -> Row:
                case = Case({}, workloads[turn], sampling={"temperature": temperature})
                return run_on(side, case)

            off, on = (row["runs"] for row in alternate([*sides.values()], len(workloads), run))
            tokens = sum(run["output_tokens_per_s"] * run["seconds"] for run in off)
            plain, drafted = (tokens / sum(run["seconds"] for run in runs) for runs in (off, on))
            yield {"traffic": name, "off": plain, "draft": drafted, "gain": drafted / plain}


def kv(_: argparse.Namespace) -> Iterator[Row]:
    """After the first run the prompt is a cache hit, so the runs are short and close together."""
    with engine() as usual, engine(kv_cache_dtype="int8") as small:
        case = Case({}, synthetic(1, (7000, 7000), (24, 24)))
        rows = alternate([usual, small], 15, lambda side, _: run_on(side, case))
    before, after = (row["gap_p50_ms"] for row in rows)
    yield {"auto": 1000 / before, "int8": 1000 / after, "gain": before / after}


def take_half_a_core() -> None:
    while True:
        now = time.monotonic()
        if int(now) % 2 or int(now * 100) % 2:
            time.sleep(0.001)


@contextmanager
def neighbour(present: bool) -> Iterator[None]:
    """In every other second, it computes for 10 ms and then rests for as long."""
    process = get_context("spawn").Process(target=take_half_a_core if present else None)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def gap(_: argparse.Namespace) -> Iterator[Row]:
    """Five streams and three long prompts under a target of 100 ms, on a fresh engine each time."""
    prompts = [Arrival(0.0, 1500, 1, after_tokens=100)] * 3
    workload = Workload("", [Arrival(0.0, 32, 200)] * 5 + prompts)

    def run(noisy: bool, turn: int) -> Row:
        with neighbour(noisy), engine(max_gap_ms=100) as own:
            return run_on(own, Case({}, replace(workload, seed=turn)))

    for name, row in zip(
        ("alone", "with a neighbour"), alternate([False, True], 5, run), strict=True
    ):
        each = ", ".join(f"{run['gap_p99_ms']:.0f}" for run in row["runs"])
        yield {"machine": name, "p99": each, "first_token_s": row["first_token_max_ms"] / 1000}


def side_by_side(sides: list[Local], workload: str, rounds: int) -> list[float]:
    def run(side: Local, turn: int) -> Row:
        return run_on(side, Case({}, named(workload, turn)))

    return [row["output_tokens_per_s"] for row in alternate(sides, rounds, run)]


def mapped(_: argparse.Namespace) -> Iterator[Row]:
    """Weights that were packed at this start, against those that an earlier one has kept."""
    with TemporaryDirectory(dir=Path.home()) as folder:
        engine(cache_dir=folder).thing.close()
        os.sync()
        with engine(cache_dir="off") as fresh, engine(cache_dir=folder) as kept:
            for name, rounds in [("single", 9), ("chat", 3)]:
                a, b = side_by_side([fresh, kept], name, rounds)
                yield {"workload": name, "fresh": a, "mapped": b, "ratio": b / a}


def lora(_: argparse.Namespace) -> Iterator[Row]:
    """`chat` on the base model, and spread over four adapters of rank 16 on every projection."""
    import peft
    import transformers

    with TemporaryDirectory() as root:
        folders = {name: f"{root}/{name}" for name in "abcd"}
        base = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL)
        for folder in folders.values():
            settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            (tuned := peft.get_peft_model(base, settings)).save_pretrained(folder)
            base = tuned.unload()
        with engine() as plain, engine(lora=folders) as adapted:
            names, job = cycle(folders), adapted.loaded.inputs.request
            adapted.loaded.inputs.request = lambda p, params, **more: job(
                p, replace(params, lora=next(names)), **more
            )
            a, b = side_by_side([plain, adapted], "chat", 5)
    yield {"base": a, "adapters": b, "ratio": b / a}


def restart(_: argparse.Namespace) -> Iterator[Row]:
    """The first token of a 6,000-token prompt, from cold and from the disk in a new engine."""
    case, times = Case({}, synthetic(1, (6000, 6000), (1, 1))), []
    for _turn in range(3):
        with TemporaryDirectory(dir=Path.home()) as folder:
            for _start in range(2):
                with engine(prefix_cache_dir=folder) as own:
                    times.append(run_on(own, case)["first_token_max_ms"])
                os.sync()
    cold, warm = median(times[::2]), median(times[1::2])
    yield {"cold_ms": cold, "restarted_ms": warm, "gain": cold / warm}


def large(flags: argparse.Namespace) -> Iterator[Row]:
    """A model that fills the memory, at int4: its start, its size and its speed."""
    began = time.perf_counter()
    with engine(flags.model, weights="int4", cache_dir="off", kv_cache_tokens=4096) as own:
        row = {
            "start_s": time.perf_counter() - began,
            "gigabytes": own.loaded.memory.footprint.weight_bytes / 1e9,
        }
        run = run_on(own, Case({}, named("single", 0)))
    row["peak_gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    yield row | {"prefill": 128_000 / run["first_token_max_ms"], "decode": 1000 / run["gap_p50_ms"]}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (draft, kv, gap, mapped, lora, restart, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--model", help="for large")
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    report(list(parts[given.part](given)), given.out)
