"""MiniLM against ONNX Runtime's int8 copy, and beside chat streams on one server.

    python benchmarks/embeddings.py peer|beside-chat|quality BANKING77_CSV

`peer` needs onnxruntime. Its server takes whatever has arrived as one padded batch, up to a size
that is tried at several values. The clients are connections of one event loop, for both.
"""

import argparse
import asyncio
import base64
import csv
import json
import random
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import numpy as np
from compare import process
from tables import ratio_range, report

from chairlift import LLM, machine
from chairlift.bench.experiment import Row, alternate
from chairlift.config import DEFAULT_MODEL

MINILM, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
Embed = Callable[[list[str]], np.ndarray]


def onnx_embedder() -> Embed:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.usable_cores()
    session = onnxruntime.InferenceSession(
        hf_hub_download(ONNX, "onnx/model_quantized.onnx"), options
    )
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str]) -> np.ndarray:
        encoded = tokenizer.encode_batch(texts)
        ids, mask = (
            np.array([e.ids for e in encoded]),
            np.array([e.attention_mask for e in encoded]),
        )
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = (mask[:, None].astype("f") @ session.run(None, inputs)[0])[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def serve_onnx(most: int, port: int) -> None:
    import uvicorn
    from fastapi import FastAPI, Request, Response

    app, embed, queue, workers = FastAPI(), onnx_embedder(), asyncio.Queue(), []

    async def work() -> None:
        while True:
            taken = [await queue.get()]
            taken += [queue.get_nowait() for _ in range(min(queue.qsize(), most - 1))]
            vectors = await asyncio.to_thread(embed, [text for text, _ in taken])
            for (_, future), vector in zip(taken, vectors, strict=True):
                future.set_result(vector)

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        workers[:] = workers or [asyncio.create_task(work())]
        queue.put_nowait(((await request.json())["input"], future := asyncio.Future()))
        item = {"embedding": base64.b64encode((await future).tobytes()).decode()}
        return Response(json.dumps({"data": [item]}), media_type="application/json")

    uvicorn.run(app, port=port, log_level="error")


async def post(port: int, path: str, bodies: Iterator[dict], heard: Callable = len) -> None:
    """One connection, on which `heard` sees every piece of a reply as it comes."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for body in map(json.dumps, bodies):
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        reply = (await reader.readuntil(b"\r\n\r\n")).lower()
        if b" 200 " not in reply[:16]:
            raise SystemExit(reply + await reader.read(999))
        if length := reply.partition(b"content-length:")[2]:
            heard(await reader.readexactly(int(length.split()[0])))
            continue
        while len(piece := await reader.readexactly(int(await reader.readline(), 16) + 2)) > 2:
            heard(piece)
    writer.close()


@contextmanager
def server(*command: object) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with process([sys.executable, *command, "--port", port], stdout=sys.stderr) as child:
        while child.poll() is None:
            try:
                asyncio.run(post(port, "/v1/embeddings", iter([request("a")])))
                break
            except (OSError, SystemExit):
                time.sleep(0.1)
        yield port


def request(texts: str | list[str]) -> dict:
    return {"model": MINILM, "input": texts, "encoding_format": "base64"}


def texts_of(lengths: list[int], sentences: list[str]) -> list[str]:
    """Of so many tokens each, with the two around them."""
    with LLM(MINILM) as llm:
        words = " ".join(sentences).lower().split()
        words = [word for word in words[:20000] if len(llm.tokenize(word)) == 3]
    rng = random.Random(0)
    return [" ".join(rng.choices(words, k=length - 2)) for length in lengths]


def rate(tokens: int, work: Callable[[], object]) -> Row:
    time.sleep(0.3)  # until the other side's threads have stopped spinning
    began = time.perf_counter()
    work()
    return {"tokens_per_s": tokens / (time.perf_counter() - began)}


def best(name: str, rows: list[Row], sizes: tuple[int, ...]) -> Row:
    own, *others = (row["tokens_per_s"] for row in rows)
    peer, size = max(zip(others, sizes, strict=True))
    pairs = zip(rows[0]["runs"], rows[1 + sizes.index(size)]["runs"], strict=True)
    ratios = [ours["tokens_per_s"] / theirs["tokens_per_s"] for ours, theirs in pairs]
    row = {"texts": name, "chairlift": own, "peer": peer, "batch": size}
    return row | {"ratio": median(ratios), "range": ratio_range(ratios)}


def peer(sentences: list[str]) -> Iterator[Row]:
    texts, sizes, onnx = texts_of([128] * 128, sentences), (1, 4, 16), onnx_embedder()
    with LLM(MINILM) as llm:
        sides = [lambda: llm.embed(texts)]
        sides += [lambda n=n: [onnx(texts[i : i + n]) for i in range(0, 128, n)] for n in sizes]
        yield best("128 tokens", alternate(sides, 7, lambda run, _: rate(128**2, run)), sizes)

    rng, sizes = random.Random(0), (1, 4, 32)
    lengths = [round(8 * 32 ** rng.random()) for _ in range(400)]
    texts = texts_of(lengths, sentences)

    async def clients(port: int) -> None:
        bodies = map(request, texts)
        await asyncio.gather(*(post(port, "/v1/embeddings", bodies) for _ in range(32)))

    with ExitStack() as stack:
        commands = [("-m", "chairlift", "serve", MINILM)]
        commands += [(__file__, "peer", "-", "--serve-onnx", size) for size in sizes]
        ports = [stack.enter_context(server(*command)) for command in commands]
        rows = alternate(ports, 5, lambda p, _: rate(sum(lengths), lambda: asyncio.run(clients(p))))
    yield best("8 to 256 tokens, over HTTP", rows, sizes)


def beside_chat(sentences: list[str]) -> Iterator[Row]:
    """10,000 texts in requests of 1,000, alone and while four streams run under 100 ms."""
    texts = (sentences * 4)[:10000]

    async def run(port: int, streams: int, embeds: bool) -> Row:
        heard: list[list[float]] = [[] for _ in range(streams)]
        body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        body |= {"model": DEFAULT_MODEL, "logprobs": 0}
        tasks = [
            asyncio.create_task(
                post(
                    port,
                    "/v1/completions",
                    iter([body]),
                    lambda _, t=t: t.append(time.perf_counter()),
                )
            )
            for t in heard
        ]
        await asyncio.sleep(1)
        began, bodies = time.perf_counter(), (request(texts[i::10]) for i in range(10))
        await (post(port, "/v1/embeddings", bodies) if embeds else asyncio.sleep(3))
        seconds = time.perf_counter() - began
        for task in tasks:
            task.cancel()
        gaps = [gap for times in heard for gap in np.diff([t for t in times if t > began])] or [0]
        p50, p99, longest = 1000 * np.percentile(gaps, [50, 99, 100])
        steps = len(gaps) / max(streams, 1)
        return {"seconds": seconds, "steps": steps, "p50": p50, "p99": p99, "longest": longest}

    flags = "--max-gap-ms", 100, "--speculate", "off"
    with server("-m", "chairlift", "serve", DEFAULT_MODEL, MINILM, *flags) as port:
        cases = [(0, True), (4, False), (4, True)]
        alone, chat, both = alternate(cases, 3, lambda case, _: asyncio.run(run(port, *case)))
    left = both["seconds"] - both["steps"] * chat["p50"] / 1000
    yield both | {
        "alone_s": alone["seconds"],
        "step_ms": chat["p50"],
        "share": alone["seconds"] / left,
    }


def quality(sentences: list[str]) -> Iterator[Row]:
    for name in (MINILM, "intfloat/e5-small-v2"):
        with LLM(name, weights="float32") as exact, LLM(name) as small:
            cosines = np.sum(exact.embed(sentences) * small.embed(sentences), 1).tolist()
        yield {"model": name, "median": f"{median(cosines):.5f}", "least": f"{min(cosines):.5f}"}


if __name__ == "__main__":
    parts = {part.__name__.replace("_", "-"): part for part in (peer, beside_chat, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--serve-onnx", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve_onnx:
        serve_onnx(given.serve_onnx, given.port)
    else:
        with given.texts.open(newline="") as file:
            report(
                list(parts[given.part]([row["text"] for row in csv.DictReader(file)])), given.out
            )
