"""Mixed traffic against a server of its own on loopback, with a busy neighbour for a third of it.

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
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

SCHEMA = {"type": "array", "items": {"enum": ["up", "down"]}, "maxItems": 4}
INVALID = [b"{", b"[]", b'{"prompt": [-1]}', b'{"prompt": "a", "n": 0}', b"[" * 999]
KINDS = ["whole"] * 3 + ["stream"] * 3 + ["slow reader", "leaver", "leaver", "invalid"]


class Soak:
    def __init__(self, port: int) -> None:
        self.port = port
        self.counts: Counter[str] = Counter()
        rng = random.Random(0)
        self.bodies = [self._body(rng) for _ in range(60)]
        self.solo = [self.whole(body) for body in self.bodies]

    @staticmethod
    def _body(rng: random.Random) -> dict:
        length = rng.choice([3, 10, 30, 30, 90, 500])
        prompt = [7] * rng.choice([0, 64]) + [rng.randrange(20, 250) for _ in range(length)]
        body = {"prompt": prompt, "max_tokens": rng.choice([2, 20, 120]), "seed": rng.randrange(99)}
        return body | {
            "temperature": rng.choice([0, 1]),
            "guided_json": rng.choice([None, None, SCHEMA]),
        }

    def connect(
        self, body: bytes | None, path: str = "/v1/completions"
    ) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.request("POST" if body else "GET", path, body)
        return connection

    def whole(self, body: dict) -> str:
        with closing(self.connect(json.dumps(body).encode())) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)["choices"][0]["text"]

    def streamed(self, body: dict, pause: float) -> str:
        with closing(self.connect(json.dumps(body | {"stream": True}).encode())) as connection:
            response = connection.getresponse()
            time.sleep(pause)
            events = [line[6:] for line in response if line.startswith(b"data: ")]
        assert events.pop() == b"[DONE]\n"
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    def client(self, seed: int, deadline: float) -> None:
        rng = random.Random(seed)
        while time.monotonic() < deadline:
            index, kind = rng.randrange(len(self.bodies)), rng.choice(KINDS)
            body = self.bodies[index] | {"priority": rng.choice([-1, 0, 0, 0])}
            if kind == "invalid":
                with closing(self.connect(rng.choice(INVALID))) as connection:
                    assert connection.getresponse().status == 400
            elif kind == "leaver":
                with closing(self.connect(json.dumps(body | {"stream": index % 2 == 0}).encode())):
                    time.sleep(rng.random() / 3)
            else:
                text = (
                    self.whole(body) if kind == "whole" else self.streamed(body, kind != "stream")
                )
                assert text == self.solo[index], body
            self.counts[kind] += 1

    def metric(self, name: str) -> float:
        with closing(self.connect(None, "/metrics")) as connection:
            text = connection.getresponse().read().decode()
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)[1])

    def phase(self, seconds: float, server: psutil.Process) -> tuple[int, int]:
        """Returns the server's memory and open files once it is idle again."""
        deadline, first = time.monotonic() + seconds, self.counts.total()
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(self.client, range(first, first + 12), [deadline] * 12))
        for _ in range(600):
            time.sleep(0.1)
            if not self.metric("kv_cache_usage_perc") and not self.metric("num_requests_waiting"):
                time.sleep(0.3)
                return server.memory_info().rss, server.num_fds()
        raise AssertionError("the server did not become idle")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=30)
    flags = parser.parse_args()
    options = ["--port", "0", "--weights", "int8", "--kv-cache-tokens", "1024", "--slots", "8"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as sink:
        command = [sys.executable, "-m", "chairlift", "serve", flags.model, *options]
        children = [server := psutil.Popen(command, stderr=sink)]
        try:
            while not (found := re.search(r"listening on .*:(\d+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            soak, third = Soak(int(found[1])), flags.minutes * 20
            memory, files = soak.phase(third, server)
            spin = f"import time\nend = time.time() + {third}\nwhile time.time() < end: pass"
            children.append(subprocess.Popen([sys.executable, "-c", spin]))
            soak.phase(third, server)
            memory_after, files_after = soak.phase(third, server)
            preemptions = soak.metric("num_preemptions_total")
        finally:
            for child in children:
                child.kill()
                child.wait()
        assert "Traceback" not in log.read_text(), log.read_text()
    print(f"{dict(soak.counts)}, {preemptions:.0f} preemptions")
    print(f"memory {memory >> 20} to {memory_after >> 20} MiB, open files {files} to {files_after}")
    assert memory_after < memory + 30 * 2**20 and files_after <= files + 1  # the swap file


if __name__ == "__main__":
    main()
