"""Measures a server with --on-demand, through Ollama's API. Every server is a fresh process.

ollama   sixteen clients, beside Ollama on the same GGUF file
loads    the first token of a model that is not loaded, and a stream's gaps during such loads
start    from a process's start to its first token, beside llama.cpp
churn    mixed traffic for models that do not fit together
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
import psutil
from tables import ROOT, report

from chairlift import machine
from chairlift.bench.experiment import Row
from chairlift.config import DEFAULT_MODEL

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
WORDS = (ROOT / "LICENSE").read_text().split()
CLIENTS = 16
MIB = 2**20


class Server(NamedTuple):
    http: httpx.Client
    process: psutil.Process
    began: float


@contextmanager
def started(command: list, probe: str, **variables: object) -> Iterator[Server]:
    """{port} in a word or a variable is a free port. It is ready once `probe` gives 200."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    words = [str(word).replace("{port}", port) for word in command]
    env = os.environ | {name: str(v).replace("{port}", port) for name, v in variables.items()}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http:
        began, silent = time.perf_counter(), subprocess.DEVNULL
        with subprocess.Popen(words, env=env, stdout=silent, stderr=silent) as child:
            try:
                while not answers(http, probe):
                    if child.poll() is not None:
                        raise SystemExit(f"it did not start: {' '.join(words)}")
                    time.sleep(0.01)
                yield Server(http, psutil.Process(child.pid), began)
            finally:
                child.terminate()


def answers(http: httpx.Client, path: str) -> bool:
    with suppress(httpx.TransportError):
        return http.get(path).status_code == 200
    return False


def ours(*arguments: object):
    serve = [sys.executable, "-m", "chairlift", "serve", *arguments, "--port", "{port}"]
    return started(serve, "/health")


def chat(http: httpx.Client, model: str, prompt: str, tokens: int, **more: object) -> Row:
    """Its text, its counts, and the time of each chunk."""
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": prompt}]
    options = {"temperature": 0, "num_predict": tokens, **more}
    body = {"model": model, "messages": messages, "options": options}
    times, parts = [time.perf_counter()], []
    with http.stream("POST", "/api/chat", json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            times.append(time.perf_counter())
            parts.append(json.loads(line))
    text = "".join(part["message"]["content"] for part in parts)
    return parts[-1] | {"text": text, "times": times}


def essay(rng: random.Random, words: int) -> str:
    return f"{' '.join(rng.choices(WORDS, k=words))}\n\nWrite a very long story with these words."


def unload(http: httpx.Client, *models: str) -> None:
    for model in models:
        http.post("/api/generate", json={"model": model, "keep_alive": 0}).raise_for_status()
    time.sleep(1)


def beside_ollama(flags: argparse.Namespace) -> list[Row]:
    def throughput(server: Server, seed: int) -> float:
        rng = random.Random(seed)
        work = [(essay(rng, rng.randint(5, 70)), rng.randint(16, 128)) for _ in range(2 * CLIENTS)]
        chat(server.http, "m", "Hi", 4)
        time.sleep(1)
        began = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            replies = list(clients.map(lambda job: chat(server.http, "m", *job), work))
        return sum(reply["eval_count"] for reply in replies) / (time.perf_counter() - began)

    runs = []
    with tempfile.TemporaryDirectory() as home:
        settings = {"HOME": home, "OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1}
        settings |= {"OLLAMA_NUM_PARALLEL": CLIENTS, "OLLAMA_CONTEXT_LENGTH": 512}
        threads = f"PARAMETER num_thread {machine.usable_cores()}"
        Path(home, "Modelfile").write_text(f"FROM {flags.gguf.resolve()}\n{threads}\n")
        for seed in range(flags.repeat):
            settings["OLLAMA_FLASH_ATTENTION"] = flags.flash_attention[
                seed % len(flags.flash_attention)
            ]
            with started([flags.ollama, "serve"], "/", **settings) as server:
                env = os.environ | {"HOME": home, "OLLAMA_HOST": str(server.http.base_url)}
                create = [flags.ollama, "create", "m"]
                subprocess.run(create, cwd=home, env=env, check=True, capture_output=True)
                theirs = throughput(server, seed)
            with ours(f"{flags.gguf},name=m", "--on-demand") as server:
                own = throughput(server, seed)
            flash = settings["OLLAMA_FLASH_ATTENTION"]
            runs.append({"flash": flash, "chairlift": own, "ollama": theirs, "ratio": own / theirs})
    return runs


def loads(flags: argparse.Namespace) -> list[Row]:
    """The stream is from the GGUF file, so the two models cannot share a tokenizer."""
    rng, other, firsts, gaps = random.Random(0), str(flags.gguf), [], []
    with ours(DEFAULT_MODEL, other, "--on-demand") as server:
        http = server.http
        for model in (DEFAULT_MODEL, other):  # which packs them, if no earlier start has
            chat(http, model, "Hi", 4)
        time.sleep(2)
        for _ in range(flags.repeat):
            unload(http, DEFAULT_MODEL)
            asked, first, *_ = chat(http, DEFAULT_MODEL, essay(rng, 5), 2)["times"]
            firsts.append(1000 * (first - asked))
            unload(http, DEFAULT_MODEL)
            body = {"json": {"model": DEFAULT_MODEL}}
            (load := threading.Timer(0.2, http.post, ["/api/generate"], body)).start()
            times = chat(http, other, essay(rng, 5), 120, ignore_eos=True)["times"]
            if load.is_alive():
                raise SystemExit("the stream ended before the load")
            gaps.append(1000 * max(b - a for a, b in pairwise(times[1:])))
    return [
        summary("the first token of a model that is not loaded", firsts),
        summary("a stream's longest gap while that model loads", gaps),
    ]


def summary(what: str, runs: list[float]) -> Row:
    return {"what": what, "median_ms": median(runs), "worst_ms": max(runs), "runs": runs}


def start(flags: argparse.Namespace) -> list[Row]:
    llama = (
        f"-t {machine.usable_cores()} -c 2048 --host 127.0.0.1 --port {{port}} --offline".split()
    )
    sides = {
        "chairlift, from the folder": lambda: ours(DEFAULT_MODEL),
        "chairlift, from the GGUF file": lambda: ours(flags.gguf),
        "llama.cpp": lambda: started([flags.llama_server, "-m", flags.gguf, *llama], "/health"),
    }
    if flags.baseline_python:
        serve = [flags.baseline_python, "-m", "chairlift", "serve", "--port", "{port}"]
        sides["baseline"] = lambda: started(serve, "/health")
    runs: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(1 + flags.repeat):  # the first packs the weights
        for side, serving in sides.items():
            with serving() as server:
                body = {"prompt": [*range(100, 108)], "max_tokens": 1}
                server.http.post("/v1/completions", json=body).raise_for_status()
                runs[side].append(1000 * (time.perf_counter() - server.began))
    rows = [summary(side, times[1:]) for side, times in runs.items()]
    return [row | {"ratio": row["median_ms"] / rows[2]["median_ms"]} for row in rows]


def megabytes(process: psutil.Process) -> float:
    """All that the server and its fork server have resident, and what each worker adds to that."""
    total = sum(each.memory_info().rss for each in (process, *process.children()))
    for worker in (worker for child in process.children() for worker in child.children()):
        with suppress(psutil.Error):
            total += worker.memory_full_info().uss
    return total / MIB


def churn(flags: argparse.Namespace) -> list[Row]:
    models, rng = [DEFAULT_MODEL, SMALL, str(flags.gguf), EMBEDDER], random.Random(0)
    jobs = [(model, essay(rng, rng.randint(5, 60))) for model in models for _ in range(4)]
    with ours(*models, "--on-demand", "--memory-limit", f"{flags.limit}M") as server:
        http, ended, outcomes = server.http, threading.Event(), []

        def answer(model: str, prompt: str) -> object:
            if model != EMBEDDER:
                return chat(http, model, prompt, 24)["text"]
            reply = http.post("/api/embed", json={"model": model, "input": [prompt, prompt[::-1]]})
            return reply.raise_for_status().json()["embeddings"]

        def client(seed: int) -> None:
            rng = random.Random(seed)
            while not ended.wait(rng.expovariate(1 / flags.pause)):
                job = rng.choice(jobs)
                try:
                    outcomes.append("same" if answer(*job) == alone[job] else "changed")
                except (httpx.HTTPError, KeyError):
                    outcomes.append("lost")

        before, sizes = megabytes(server.process), {}
        with ThreadPoolExecutor(5) as threads:
            peak = threads.submit(watch, server, ended, sizes)
            try:
                alone = {job: answer(*job) for job in jobs}
                clients = [threads.submit(client, seed) for seed in range(4)]
                time.sleep(flags.seconds)
            finally:
                ended.set()
            for each in clients:
                each.result()
        unload(http, *models)
        time.sleep(1)
        row = {"seconds": flags.seconds, "requests": len(outcomes)}
        row |= {outcome: outcomes.count(outcome) for outcome in ("lost", "changed")}
        row |= {"models_mb": sum(sizes.values()), "limit_mb": flags.limit, "peak_mb": peak.result()}
        return [row | {"before_mb": before, "after_mb": megabytes(server.process)}]


def watch(server: Server, ended: threading.Event, sizes: dict[str, float]) -> float:
    """The most memory that it sees. It notes each model's bytes in the ledger."""
    peak, turn = 0.0, 0
    while not ended.wait(0.2):
        peak, turn = max(peak, megabytes(server.process)), turn + 1
        if turn % 5 == 0:
            loaded = server.http.get("/api/ps").json()["models"]
            sizes |= {model["name"]: model["size"] / MIB for model in loaded}
    return peak


if __name__ == "__main__":
    studies = {"ollama": beside_ollama, "loads": loads, "start": start, "churn": churn}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--gguf", type=Path, help="a file of SmolLM2-360M")
    parser.add_argument("--ollama", default="ollama")
    parser.add_argument(
        "--flash-attention", nargs="+", default=["0", "1"], help="Ollama's, in turn"
    )
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--baseline-python", help="with another checkout, for `start`")
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--pause", type=float, default=6, help="between one client's requests")
    parser.add_argument("--limit", type=int, default=1024, help="MiB")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    report(studies[flags.study](flags), flags.out)
