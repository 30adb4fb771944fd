"""What features and sizes cost, and the time that Python takes between two native calls.

python benchmarks/overheads.py sizes|features|steps
"""

import argparse
import itertools
import json
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from tables import report

from chairlift import LLM, SamplingParams
from chairlift.batch.job import run_job
from chairlift.batch.local import LocalRunner
from chairlift.batch.spec import JobSpec
from chairlift.bench.experiment import alternate
from chairlift.config import EngineOptions
from chairlift.engine.session import run_all
from chairlift.simulate.workload import synthetic

OPTIONS = {"speculate": "off"}
TEXTS = [f"Describe mountain number {i} as JSON." for i in range(96)]
PEAK = {"type": "object", "properties": {"name": {"type": "string"}, "notes": {"type": "string"}}}
ENDLESS = {"type": "array", "items": PEAK | {"required": ["name", "notes"]}, "minItems": 20}


def timed(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def features(model: str) -> list[dict]:
    """The same 96 prompts and 24 tokens each, in three ways."""

    def library(**settings: object) -> float:
        params = SamplingParams(max_tokens=24, temperature=0, **settings)
        with LLM(model, **OPTIONS) as llm:
            llm.generate("warm", SamplingParams(max_tokens=1, json_schema=ENDLESS))
            return timed(lambda: llm.chat(TEXTS, params))

    def batch() -> float:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "in.jsonl")
            source.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
            spec = JobSpec(
                prompt="{text}", defaults={"max_tokens": 24, "temperature": 0, "ignore_eos": True}
            )
            runner = LocalRunner(model, EngineOptions(**OPTIONS), [])
            return timed(
                lambda: run_job(str(source), Path(folder, "out"), spec, lambda *_: runner, id)
            )

    ways = {
        "LLM.chat": lambda: library(ignore_eos=True),
        "with a JSON schema": lambda: library(json_schema=ENDLESS),
        "as a batch job": batch,
    }
    rows = alternate(list(ways.values()), 3, lambda way, _: {"seconds": way()})
    return [{"way": name, "seconds": row["seconds"]} for name, row in zip(ways, rows, strict=True)]


def one_size(model: str, count: int, prompt: int, output: int, slots: int) -> dict:
    workload = synthetic(count, (prompt, prompt), (output, output))
    prompts = [workload.prompt(index, 32000) for index in range(count)]
    params = SamplingParams(max_tokens=output, temperature=0, ignore_eos=True)
    with LLM(model, slots=slots, **OPTIONS) as llm:
        seconds = timed(lambda: llm.generate(prompts, params))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {
        "requests": count,
        "prompt": prompt,
        "slots": slots,
        "seconds": seconds,
        "peak_MiB": peak,
    }


def sizes(model: str) -> list[dict]:
    """Longer prompts, more running and more waiting, each at its usual size and ten times that."""
    pairs = [((1, 800, 1, 32), (1, 8000, 1, 32)), ((26, 8, 24, 26), (256, 8, 24, 256))]
    pairs.append(((1000, 1, 1, 32), (10000, 1, 1, 32)))
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        return [fresh.submit(one_size, model, *size).result() for size in itertools.chain(*pairs)]


def steps(model: str) -> list[dict]:
    """While so many requests stream. The processor time leaves out any wait for the GIL."""
    between: list[tuple[float, float]] = []
    ended = 0.0, 0.0

    def timed_run(*arguments: object) -> object:
        nonlocal ended
        between.append((time.perf_counter() - ended[0], time.thread_time() - ended[1]))
        outcome = run(*arguments)
        ended = time.perf_counter(), time.thread_time()
        return outcome

    def stream(case: dict, _: int) -> dict:
        params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True, stop=case["stop"])
        prompts = [[index, 6, 7, 8] for index in range(case["streams"])]
        between.clear()
        run_all(llm.engine, [llm.inputs.request(p, params, stream=True) for p in prompts])
        wall, processor = (1e6 * median(column) for column in zip(*between, strict=True))
        return {"step_us": wall, "token_us": wall / len(prompts), "step_cpu_us": processor}

    cases = [{"streams": count, "stop": None} for count in (1, 16, 32, 256)]
    cases.append({"streams": 32, "stop": "The End"})
    with LLM(model, slots=256, **OPTIONS) as llm:
        run, llm.loaded.backend.run = llm.loaded.backend.run, timed_run
        rows = alternate(cases, 3, stream)
    return [case | row for case, row in zip(cases, rows, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("part", choices=("sizes", "features", "steps"))
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    parts = {"sizes": sizes, "features": features, "steps": steps}
    report(parts[flags.part](flags.model), flags.out)
