"""How right and how fast labelling is, on the test set of Banking77 (Casanueva et al., 2020).

The examples are drawn from that set too, and are left out of the rows that are labelled.
"""

import argparse
import csv
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import httpx
from compare import process

from chairlift import LLM, SamplingParams, machine
from chairlift.bench.experiment import Row, alternate, environment
from chairlift.cli.output import table
from chairlift.config import DEFAULT_MODEL
from chairlift.engine.rounds import run_each, run_one
from chairlift.llm.classify import Classifier

SETS, INTENTS, EXAMPLES = 3, 4, 2
LLAMA_ROWS = 32  # it is slow enough for these to give its rate

Pairs = list[tuple[str, str]]


class Problem(NamedTuple):
    labels: list[str]
    examples: Pairs
    rows: Pairs


def problems(path: Path, seed: int) -> tuple[list[Problem], Problem]:
    """The small sets, and all intents at once. Rows are shuffled, so the first are a sample."""
    texts: dict[str, list[str]] = {}
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            texts.setdefault(row["category"], []).append(row["text"].strip())
    rng = random.Random(seed)

    def problem(labels: list[str]) -> Problem:
        drawn = {label: rng.sample(texts[label], len(texts[label])) for label in labels}
        examples = [(text, label) for label in labels for text in drawn[label][:EXAMPLES]]
        rows = [(text, label) for label in labels for text in drawn[label][EXAMPLES:]]
        return Problem(labels, examples, rng.sample(rows, len(rows)))

    sets = [problem(rng.sample(sorted(texts), INTENTS)) for _ in range(SETS)]
    return sets, problem(sorted(texts))


def open_model(flags: argparse.Namespace) -> LLM:
    return LLM(flags.model, weights="int8", threads=flags.threads, kv_cache_tokens=16384)


def judged(llm: LLM, problem: Problem, examples: bool, unbiased: bool) -> Row:
    engine = llm.engine
    classifier = Classifier(llm.inputs, problem.labels, problem.examples * examples)
    if unbiased:
        run_one(engine, classifier.calibrate())
    works = ((row, classifier.score(classifier.encode(row[0]))) for row in problem.rows)
    ranked = sorted(
        (found.probabilities[found.label], text, found.label == truth)
        for (text, truth), found in run_each(engine, works, llm.stats.slots)
    )
    right, half = [100 * is_right for _, _, is_right in ranked], len(ranked) // 2
    row = {"intents": len(problem.labels), "examples": EXAMPLES * examples, "unbiased": unbiased}
    row |= {"rows": len(right), "accuracy": fmean(right)}
    row |= {"confident_half": fmean(right[half:]), "other_half": fmean(right[:half])}
    print(row, file=sys.stderr)
    return row


def averaged(runs: list[Row]) -> Row:
    means = {k: fmean(r[k] for r in runs) for k in ("accuracy", "confident_half", "other_half")}
    return runs[0] | means | {"rows": sum(r["rows"] for r in runs), "runs": runs}


def small_sets(flags: argparse.Namespace) -> list[Row]:
    sets, _ = problems(flags.data, flags.seed)
    with open_model(flags) as llm:
        ways = product((True, False), repeat=2)
        return [averaged([judged(llm, each, *way) for each in sets]) for way in ways]


def all_intents(flags: argparse.Namespace) -> list[Row]:
    _, whole = problems(flags.data, flags.seed)
    sample = whole._replace(rows=whole.rows[: flags.rows])
    with open_model(flags) as llm:
        return [judged(llm, sample, flags.examples, unbiased=True)]


def timed(problem: Problem, answer: Callable[[list[str]], list[str]]) -> Row:
    began = time.perf_counter()
    answers = answer([text for text, _ in problem.rows])
    rate = len(answers) / (time.perf_counter() - began)
    pairs = zip(answers, problem.rows, strict=True)
    right = [spoken(given) == spoken(truth) for given, (_, truth) in pairs]
    return {"rows": len(answers), "rows_per_s": rate, "accuracy": 100 * fmean(right)}


def spoken(label: str) -> str:
    return label.replace("_", " ")


def conversations(llm: LLM, problem: Problem, aligned: bool) -> Callable[[str], list[dict]]:
    """Labelling's own prompts. Unless `aligned`, without the rule that fills a block."""
    classifier = Classifier(llm.inputs, problem.labels, problem.examples)

    def conversation(text: str) -> list[dict]:
        system, *turns = classifier.conversation(text)
        plain = system | {"content": system["content"].partition("\n")[2]}
        return [system if aligned else plain, *turns]

    return conversation


def labelling(flags: argparse.Namespace, problem: Problem) -> Row:
    """The time includes the shared prompt, and measuring the bias."""
    with open_model(flags) as llm:
        llm.generate("warm", SamplingParams(max_tokens=1))
        label = partial(llm.classify, labels=problem.labels, examples=problem.examples)
        return timed(problem, lambda texts: [found.label for found in label(texts)])


def generating(flags: argparse.Namespace, problem: Problem, aligned: bool) -> Row:
    params = SamplingParams(temperature=0, choice=[*map(spoken, problem.labels)])
    with open_model(flags) as llm:
        llm.generate("warm", params)
        ask = conversations(llm, problem, aligned)
        return timed(problem, lambda texts: [r.text for r in llm.chat([*map(ask, texts)], params)])


@contextmanager
def llama_server(flags: argparse.Namespace) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    slots = flags.llama_slots
    command = [flags.llama_server, "-m", flags.gguf, "-t", flags.threads, "-np", slots]
    command += ["-c", 1024 * slots, "-no-kvu", "-fa", "on", "--cache-ram", 0, "--offline"]
    command += ["--host", "127.0.0.1", "--port", port]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with process(command, stdout=subprocess.DEVNULL) as child, closing(client):
        while child.poll() is None:
            with suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    break
            time.sleep(0.05)
        else:
            raise SystemExit("llama.cpp's server did not start")
        yield client


def with_llama(flags: argparse.Namespace, problem: Problem) -> Row:
    """Each of its slots gets the shared prompt before the clock starts."""
    with open_model(flags) as llm:
        ask = conversations(llm, problem, aligned=False)
    grammar = "root ::= " + " | ".join(json.dumps(spoken(label)) for label in problem.labels)

    def answer(text: str, slot: int = -1) -> str:
        body = {"messages": ask(text), "grammar": grammar, "temperature": 0, "id_slot": slot}
        reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        return reply["choices"][0]["message"]["content"]

    with llama_server(flags) as client, ThreadPoolExecutor(flags.llama_slots) as pool:
        list(pool.map(partial(answer, "warm"), range(flags.llama_slots)))
        fewer = problem._replace(rows=problem.rows[:LLAMA_ROWS])
        return timed(fewer, lambda texts: list(pool.map(answer, texts)))


def speed(flags: argparse.Namespace) -> list[Row]:
    """A round for each small set, on fresh engines. A ratio is the median of the rounds'."""
    sets = [
        each._replace(rows=each.rows[: flags.rows]) for each in problems(flags.data, flags.seed)[0]
    ]
    sides = {
        "labels": labelling,
        "constrained generation": partial(generating, aligned=False),
        "the same, with the block-filling rule": partial(generating, aligned=True),
    }
    if flags.llama_server:
        sides["llama.cpp with a grammar"] = with_llama
    rows = alternate([*sides.values()], flags.rounds, lambda side, i: side(flags, sets[i % SETS]))
    for row in rows:
        pairs = zip(rows[0]["runs"], row["runs"], strict=True)
        row["labels_are_faster_by"] = median(a["rows_per_s"] / b["rows_per_s"] for a, b in pairs)
    return [{"side": name} | row for name, row in zip(sides, rows, strict=True)]


def main() -> None:
    modes = {"sets": small_sets, "all": all_intents, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("data", type=Path, help="Banking77's test.csv")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=200, help="for all intents, or a timed set")
    parser.add_argument("--no-examples", dest="examples", action="store_false", help="with all")
    parser.add_argument("--rounds", type=int, default=SETS)
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--gguf", type=Path, help="the same model at Q8_0, for llama.cpp")
    parser.add_argument("--llama-slots", type=int, default=4)
    parser.add_argument("--out", type=Path, required=True, help="writes OUT.json")
    flags = parser.parse_args()
    if bool(flags.llama_server) != bool(flags.gguf):
        parser.error("--llama-server and --gguf go together")

    rows = modes[flags.mode](flags)
    about = {"environment": environment(), "model": flags.model, "seed": flags.seed}
    Path(f"{flags.out}.json").write_text(json.dumps(about | {"rows": rows}) + "\n")
    print(table([{key: value for key, value in row.items() if key != "runs"} for row in rows]))


if __name__ == "__main__":
    main()
