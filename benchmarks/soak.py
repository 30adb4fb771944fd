"""Mixed traffic on every route of a server of its own, with a busy neighbour for a third of it.

It fails on any 5xx, stuck request or leak, and on any answer that differs from its solo run.

    python benchmarks/soak.py --minutes 30
"""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
SCHEMA = {"type": "array", "items": {"enum": ["up", "down"]}, "maxItems": 4}
INVALID = [b"{", b"[]", b'{"model": 5}', b"[" * 999]
KINDS = ["whole"] * 3 + ["stream"] * 3 + ["slow reader", "leaver", "leaver", "invalid"]
WORDS = ["up", "down", "snow", "lift", "queue", "seat", "wind", "rope"]

# The keys under which a reply has its answer, and those under which a stream's events have it.
ANSWER = {"text", "content", "embedding", "relevance_score", "prompt", "count", "input_tokens"}
PIECES = {"text", "content", "delta"}


class Call(NamedTuple):
    path: str
    body: dict


class Held(NamedTuple):
    """By a server and its workers."""

    memory: int  # MiB, where a page that they share counts once
    files: int  # the server's, without its sockets to the workers
    processes: int

    @classmethod
    def by(cls, server: psutil.Process) -> "Held":
        children = server.children(recursive=True)
        memory = sum(process.memory_full_info().pss for process in [server, *children])
        return cls(memory >> 20, server.num_fds() - len(children), 1 + len(children))


def calls(model: dict, rng: random.Random) -> Iterator[Call]:
    def text(*lengths: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.choice(lengths)))

    for _ in range(12):
        named, texts = {"model": model["id"]}, [text(1, 8, 40) for _ in range(rng.choice([1, 70]))]
        if model["task"] == "embed":
            yield Call("/v1/embeddings", named | {"input": texts, "encoding_format": "base64"})
            continue
        if model["task"] == "rerank":
            yield Call("/v1/rerank", named | {"query": text(3), "documents": texts[:9]})
            continue
        prompt = "snow " * rng.choice([0, 20]) + text(1, 6, 6, 20, 100)
        said, length = [{"role": "user", "content": prompt}], rng.choice([2, 20, 120])
        body = named | {"seed": rng.randrange(99), "temperature": rng.choice([0, 1])}
        body |= {"guided_json": rng.choice([None, None, SCHEMA]), "max_tokens": length}
        yield Call("/v1/completions", body | {"prompt": prompt})
        yield Call("/v1/chat/completions", body | {"messages": said})
        yield Call("/v1/responses", body | {"input": prompt, "max_output_tokens": length})
        if not body["temperature"]:  # this API has no seed
            yield Call("/v1/messages", body | {"messages": said})
        yield rng.choice(
            [
                Call("/tokenize", named | {"prompt": prompt}),
                Call("/detokenize", named | {"tokens": rng.choices(range(250), k=9)}),
                Call("/v1/messages/count_tokens", named | {"messages": said}),
            ]
        )


def gathered(value: object, keys: set[str], key: str = "") -> str:
    if isinstance(value, dict):
        return "".join(gathered(v, keys, k) for k, v in value.items() if k != "usage")
    if isinstance(value, list):
        return "".join(gathered(item, keys, key) for item in value)
    return str(value) if key in keys and value is not None else ""


class Soak:
    def __init__(self, port: int) -> None:
        self.port = port
        self.counts: Counter[str] = Counter()
        rng, models = random.Random(0), json.loads(self.get("/v1/models"))["data"]
        self.calls = [call for model in models for call in calls(model, rng)]
        self.solo = [self.whole(call) for call in self.calls]
        assert sum(map(bool, self.solo)) > 0.8 * len(self.solo), "the answers are not being read"

    def connect(self, path: str, body: dict | bytes | None) -> closing[http.client.HTTPConnection]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("POST" if body else "GET", path, content)
        return closing(connection)

    def get(self, path: str, body: dict | None = None, pause: float = 0) -> bytes:
        with self.connect(path, body) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            time.sleep(pause)
            return response.read()

    def whole(self, call: Call) -> str:
        return gathered(json.loads(self.get(*call)), ANSWER)

    def streamed(self, call: Call, pause: float) -> str:
        stream = self.get(call.path, call.body | {"stream": True}, pause)
        events = [json.loads(line) for line in re.findall(rb"^data: ({.*)$", stream, re.M)]
        assert not any(event.get("error") for event in events), events
        return gathered([e for e in events if e.get("type", "delta").endswith("delta")], PIECES)

    def client(self, seed: int, deadline: float) -> None:
        rng = random.Random(seed)
        while time.monotonic() < deadline:
            index, kind = rng.randrange(len(self.calls)), rng.choice(KINDS)
            path, body = self.calls[index]
            call = Call(path, body | {"priority": rng.choice([-1, 0, 0, 0])})
            if kind == "invalid":
                with self.connect(path, rng.choice(INVALID)) as connection:
                    assert connection.getresponse().status == 400
            elif kind == "leaver":
                with self.connect(path, call.body | {"stream": index % 2 == 0}):
                    time.sleep(rng.random() / 3)
            elif kind == "whole" or "max_tokens" not in body:
                assert self.whole(call) == self.solo[index], call
            else:
                assert self.streamed(call, kind != "stream") == self.solo[index], call
            self.counts[kind] += 1

    def metric(self, name: str) -> float:
        text = self.get("/metrics").decode()
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))

    def phase(self, seconds: float, server: psutil.Process) -> Held:
        """Returns what the server holds once it is idle again."""
        deadline, first = time.monotonic() + seconds, self.counts.total()
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(self.client, range(first, first + 12), [deadline] * 12))
        for _ in range(600):
            time.sleep(0.1)
            if not self.metric("kv_cache_usage_perc") and not self.metric("num_requests_waiting"):
                time.sleep(0.3)
                return Held.by(server)
        raise AssertionError("the server did not become idle")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="repeatable (default: one of each kind)")
    parser.add_argument("--minutes", type=float, default=30)
    flags = parser.parse_args()
    options = [f"{model},kv_cache_tokens=1024" for model in flags.model or MODELS]
    options += ["--port", "0", "--slots", "8"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as sink:
        command = [sys.executable, "-m", "chairlift", "serve", *options]
        children = [server := psutil.Popen(command, stderr=sink)]
        try:
            while not (found := re.search(r"listening on .*:(\d+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            soak, third = Soak(int(found[1])), flags.minutes * 20
            before = soak.phase(third, server)
            spin = f"import time\nend = time.time() + {third}\nwhile time.time() < end: pass"
            children.append(subprocess.Popen([sys.executable, "-c", spin]))
            soak.phase(third, server)
            after = soak.phase(third, server)
            workers = server.children(recursive=True)
            preemptions = soak.metric("num_preemptions_total")
        finally:
            for child in children:
                child.kill()
                child.wait()
        assert "Traceback" not in log.read_text(), log.read_text()
    print(f"{dict(soak.counts)}, {preemptions:.0f} preemptions")
    print(f"after a third: {before}\nat the end: {after}")
    assert after.memory < before.memory + 30
    assert after.files <= before.files + 1  # the swap file
    assert after.processes <= 4  # the server, the fork server and two idle workers
    assert not psutil.wait_procs(workers, timeout=5)[1], "a worker has outlived its server"


if __name__ == "__main__":
    main()
