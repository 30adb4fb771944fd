"""Pictures on SmolVLM: beside other engines, beside streams, and in a server that gets none.

Each is a receipt of 640x480 that no engine has seen. compare.py says how to set up
llama.cpp, whose --model and --mmproj go in --llama-server.
"""

import argparse
import base64
import io
import json
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import numpy as np
from compare import peak_megabytes, process
from PIL import Image
from receipts import receipt
from tables import report

from chairlift.bench.experiment import Row

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # which MODEL was made from
QUESTION, TOKENS = "Describe this picture.", 32


def picture(seed: int, size: tuple[int, int] = (640, 480)) -> Image.Image:
    return receipt(seed)[0].convert("RGB").resize(size)


def part_of(image: Image.Image) -> dict:
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def chunks(port: int, parts: list[dict], text: str, tokens: int) -> Iterator[dict]:
    body = {
        "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
    }
    with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        headers = {"content-type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        if (response := connection.getresponse()).status != 200:
            raise ConnectionError(response.read())
        yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def has_text(chunk: dict) -> bool:
    return any(choice["delta"].get("content") for choice in chunk["choices"])


def ask(port: int, image: Image.Image, question: str = QUESTION, tokens: int = TOKENS) -> Row:
    parts, row, began = [part_of(image)], {}, time.perf_counter()
    for chunk in chunks(port, parts, question, tokens):
        if has_text(chunk):
            row.setdefault("first_token_s", time.perf_counter() - began)
        if usage := chunk.get("usage"):
            row["prompt_tokens"] = usage["prompt_tokens"]
    return row | {"answer_s": time.perf_counter() - began}


@contextmanager
def serving(command: list) -> Iterator[tuple[int, subprocess.Popen]]:
    """Once it has answered a text."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with process([*command, "--port", port], stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            with suppress(ConnectionError):
                list(chunks(port, [], "Hello", 1))
                break
            time.sleep(0.01)
        else:
            raise SystemExit(f"{command} did not start")
        yield port, child


def ours(
    flags: argparse.Namespace, *more: object, python: str = sys.executable, model: str = MODEL
) -> list:
    return [python, "-m", "chairlift", "serve", model, "--threads", flags.threads, *more]


def with_transformers(flags: argparse.Namespace) -> Callable[[Image.Image], Row]:
    import torch
    import transformers

    torch.set_num_threads(flags.threads)
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=flags.dtype)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )

    def answer(image: Image.Image) -> Row:
        began = time.perf_counter()
        inputs = processor(text=text, images=[image], return_tensors="pt")
        model.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        count = inputs["input_ids"].shape[1]
        return {"prompt_tokens": count, "answer_s": time.perf_counter() - began}

    return answer


def middle(runs: list[Row]) -> Row:
    return {key: median(run[key] for run in runs) for key in runs[0]} | {"runs": runs}


def speed(flags: argparse.Namespace) -> list[Row]:
    """The engines take turns. A second question follows each of chairlift's answers."""
    with ExitStack() as stack:
        port, _ = stack.enter_context(serving(ours(flags)))
        engines: dict[str, Callable[[Image.Image], Row]] = {"chairlift": partial(ask, port)}
        engines["chairlift, a second question"] = partial(ask, port, question="Which shop is it?")
        if flags.llama_server:
            options = f"-t {flags.threads} -np 1 -c 4096 -fa on --cache-ram 0 --offline".split()
            command = [*shlex.split(flags.llama_server), *options, "--host", "127.0.0.1"]
            engines["llama.cpp"] = partial(ask, stack.enter_context(serving(command))[0])
        if flags.dtype:
            engines[f"transformers, {flags.dtype}"] = with_transformers(flags)
        for answer in engines.values():
            answer(picture(99, (640, 16)))  # which has few tiles, and loads a tower
        runs: dict[str, list[Row]] = {name: [] for name in engines}
        for seed in range(flags.repeat):
            for name, answer in engines.items():
                runs[name].append(answer(picture(seed)))
    return [{"engine": name} | middle(rows) for name, rows in runs.items()]


def streams(flags: argparse.Namespace) -> list[Row]:
    """Eight pictures come at once, the first that the server has seen, while four streams run."""
    over, running = threading.Event(), threading.Barrier(5)

    def stream(port: int, index: int) -> list[float]:
        times = []
        for _ in filter(has_text, chunks(port, [], f"Tell story number {index}.", 8000)):
            times.append(time.perf_counter())
            if len(times) == 8:
                running.wait()
            if over.is_set():
                break
        return times[8:]

    command = ours(flags, "--max-gap-ms", flags.gap, "--speculate", "off")
    with serving(command) as (port, _), ThreadPoolExecutor(12) as pool:
        readers = [pool.submit(stream, port, index) for index in range(4)]
        running.wait(60)
        try:
            answers = list(pool.map(lambda seed: ask(port, picture(seed), tokens=4), range(8)))
        finally:
            over.set()
        gaps = 1000 * np.concatenate([np.diff(reader.result()) for reader in readers])
    p50, p99, longest = map(float, np.percentile(gaps, (50, 99, 100)))
    row = {"target_ms": flags.gap, "p50_ms": p50, "p99_ms": p99, "longest_ms": longest}
    return [row | {"all_answered_s": max(answer["answer_s"] for answer in answers)}]


def idle(flags: argparse.Namespace) -> list[Row]:
    """Up to a first answer to a text. The first start of each, which may pack, does not count."""
    commands = {"SmolVLM-256M": ours(flags), "SmolLM2-135M": ours(flags, model=TEXT_MODEL)}
    if python := flags.baseline_python:
        commands["SmolLM2-135M, before pictures"] = ours(flags, python=python, model=TEXT_MODEL)
    runs: dict[str, list[Row]] = {name: [] for name in commands}
    for _ in range(flags.repeat + 1):
        for name, rows in runs.items():
            began = time.perf_counter()
            with serving(commands[name]) as (_, child):
                start = time.perf_counter() - began
                rows.append({"start_s": start, "peak_mb": peak_megabytes(child)})
                child.terminate()  # which lets it finish writing
                child.wait()
    return [{"server": name} | middle(rows[1:]) for name, rows in runs.items()]


if __name__ == "__main__":
    measurements = {each.__name__: each for each in (speed, streams, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--gap", type=float, default=50, help="the streams' target, in ms")
    parser.add_argument("--llama-server", help="its command")
    parser.add_argument("--dtype", help="run transformers too, in this")
    parser.add_argument("--baseline-python", help="that of an installation from before pictures")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    report(measurements[flags.measurement](flags), flags.out)
