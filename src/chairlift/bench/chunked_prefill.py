"""One seeded trace at three prefill budgets, each run in a fresh process."""

import hashlib
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from chairlift.bench.experiment import Row, alternate
from chairlift.llm.llm import LLM
from chairlift.request import SamplingParams
from chairlift.simulate.workload import synthetic

BUDGETS = (32, 128, 512)  # at the last, every prompt fits one chunk
OUTPUT_TOKENS = 32


def compare_budgets(
    model: str, vocabulary: int, options: Row, seed: int, repeats: int
) -> tuple[list[Row], Row]:
    """The table's rows, and what it takes to repeat the comparison exactly."""
    workload = synthetic(8, (64, 512), (OUTPUT_TOKENS, OUTPUT_TOKENS), seed)
    prompts = [workload.prompt(index, vocabulary) for index in range(8)]
    cases = [
        {"policy": p, "prefill_budget": b} for p in ("interleaved", "continuous") for b in BUDGETS
    ]
    order = []

    def run(case: Row, repeat: int) -> Row:
        order.append(case)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_measure, model, {"slots": 4} | options | case, prompts).result()

    rows = [case | row for case, row in zip(cases, alternate(cases, repeats, run), strict=True)]
    return rows, {
        "token_ids": prompts,
        "token_ids_sha256": _digest(prompts),
        "output_tokens": OUTPUT_TOKENS,
        "process_order": order,
    }


def _measure(model: str, options: Row, prompts: list[list[int]]) -> Row:
    params = SamplingParams(max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True)
    options = {"prefix_cache": False} | options
    with LLM(model, **options) as llm:
        llm.generate([prompts[0][:64]], params)
        gaps: list[list[float]] = []
        llm.engine.subscribe(lambda step: gaps.append(step.gaps))
        began = time.perf_counter()
        results = llm.generate(prompts, params)
        seconds = time.perf_counter() - began
    every = [1000 * max(closed) for closed in gaps if closed]
    return {
        "output_tokens_per_s": sum(len(result.token_ids) for result in results) / seconds,
        "gap_p50_ms": median(every),
        "gap_max_ms": max(every),
        "decode_gaps_ms": every,
        "output_sha256": _digest([result.token_ids for result in results]),
    }


def _digest(tokens: list[list[int]]) -> str:
    return hashlib.sha256(json.dumps(tokens, separators=(",", ":")).encode()).hexdigest()
