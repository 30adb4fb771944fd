"""How fast a language model labels, beside generating a label, on four Banking77 intents."""

import argparse
import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median

import httpx
from compare import process
from labels import Task, banking, draw

from chairlift import LLM, SamplingParams, machine
from chairlift.bench.experiment import Row, alternate, environment
from chairlift.cli.output import table
from chairlift.config import DEFAULT_MODEL
from chairlift.labelling.language import LanguageScorer
from chairlift.labelling.problem import Example, Problem

SETS, INTENTS, EXAMPLES = 3, 4, 2
LLAMA_ROWS = 32  # it is slow enough for these to give its rate


def open_model(flags: argparse.Namespace) -> LLM:
    return LLM(flags.model, threads=flags.threads, kv_cache_tokens=16384)


def timed(problem: Task, answer: Callable[[list[str]], list[str]]) -> Row:
    began = time.perf_counter()
    answers = answer([text for text, _ in problem.rows])
    rate = len(answers) / (time.perf_counter() - began)
    pairs = zip(answers, problem.rows, strict=True)
    right = [spoken(given) == spoken(truth) for given, (_, truth) in pairs]
    return {"rows": len(answers), "rows_per_s": rate, "accuracy": 100 * fmean(right)}


def spoken(label: str) -> str:
    return label.replace("_", " ")


def conversations(llm: LLM, problem: Task, aligned: bool) -> Callable[[str], list[dict]]:
    """Labelling's own prompts. Unless `aligned`, without the rule that fills a block."""
    examples = [Example(text, (label,)) for text, label in problem.examples]
    posed = Problem(labels=dict.fromkeys(problem.labels, ""), examples=examples)
    scorer = LanguageScorer(llm.inputs, posed, posed.in_turns())

    def conversation(text: str) -> list[dict]:
        system, *turns = scorer.conversation(text)
        plain = system | {"content": system["content"].partition("\n")[2]}
        return [system if aligned else plain, *turns]

    return conversation


def labelling(flags: argparse.Namespace, problem: Task) -> Row:
    """The time includes the shared prompt, and measuring the bias."""
    with open_model(flags) as llm:
        llm.generate("warm", SamplingParams(max_tokens=1))
        label = partial(llm.classify, labels=problem.labels, examples=problem.examples)
        return timed(problem, lambda texts: [found.label for found in label(texts)])


def generating(flags: argparse.Namespace, problem: Task, aligned: bool) -> Row:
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


def with_llama(flags: argparse.Namespace, problem: Task) -> Row:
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
    sets = [draw(banking(flags.data), flags.seed + i, INTENTS, EXAMPLES, None) for i in range(SETS)]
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Banking77's test.csv")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=SETS)
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--gguf", type=Path, help="the same model at Q8_0, for llama.cpp")
    parser.add_argument("--llama-slots", type=int, default=4)
    parser.add_argument("--out", type=Path, required=True, help="writes OUT.json")
    flags = parser.parse_args()
    if bool(flags.llama_server) != bool(flags.gguf):
        parser.error("--llama-server and --gguf go together")

    rows = speed(flags)
    about = {"environment": environment(), "model": flags.model, "seed": flags.seed}
    Path(f"{flags.out}.json").write_text(json.dumps(about | {"rows": rows}) + "\n")
    print(table([{key: value for key, value in row.items() if key != "runs"} for row in rows]))


if __name__ == "__main__":
    main()
