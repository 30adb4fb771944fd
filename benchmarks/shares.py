"""Fair shares over HTTP: a first token beside a backlog, two keys' shares, and their cost.

It starts its own server on loopback, passes on any flags that it does not know, and prints JSON.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from statistics import mean, median

import httpx

from chairlift.bench.experiment import environment

WEIGHTS = {"heavy": 3, "light": 1, "other": 1}  # each key is its own name
PROMPT, OUTPUT = 32, 16
SLOTS = 16


class Load:
    """Bare sockets, since the client shares the machine and has to cost next to nothing."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.tokens = Counter[str]()
        self._rng = random.Random(0)

    async def ask(self, key: str, max_tokens: int = OUTPUT) -> float:
        """Seconds to the first token. No two prompts share a prefix."""
        prompt = [self._rng.randrange(10, 250) for _ in range(PROMPT)]
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        text = json.dumps(body | {"temperature": 0})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nx-api-key: {key}\r\n"
        began, first = time.perf_counter(), 0.0
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(
                f"{head}Connection: close\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
            )
            if b" 200 " not in (status := await reader.readline()):
                raise RuntimeError(f"the server answered {status!r}")
            async for line in reader:
                if line.startswith(b"data: {"):
                    first = first or time.perf_counter() - began
                    self.tokens[key] += 1
        finally:
            writer.close()
        return first

    @asynccontextmanager
    async def busy(self, **requests: int) -> AsyncIterator[None]:
        """Keeps so many requests of each key open."""

        async def repeat(key: str) -> None:
            while True:  # of several lengths, or they would all end together
                await self.ask(key, self._rng.randint(OUTPUT // 2, OUTPUT * 3 // 2))

        async with asyncio.TaskGroup() as group:
            keys = (key for key, count in requests.items() for _ in range(count))
            tasks = [group.create_task(repeat(key)) for key in keys]
            await self._until_open(lambda count: count >= 0.9 * len(tasks))
            yield
            for task in tasks:
                task.cancel()
        await self._until_open(lambda count: count == 0)

    async def rates(self, seconds: float, **requests: int) -> dict[str, float]:
        """Each key's output tokens a second, after a start that is not counted."""
        async with self.busy(**requests):
            await asyncio.sleep(seconds / 4)
            self.tokens.clear()
            began = time.perf_counter()
            await asyncio.sleep(seconds)
            return {key: self.tokens[key] / (time.perf_counter() - began) for key in requests}

    async def metric(self, *names: str) -> float:
        url, key = f"http://127.0.0.1:{self.port}/metrics", {"x-api-key": "light"}
        text = (await asyncio.to_thread(httpx.get, url, headers=key, trust_env=False)).text
        return sum(float(re.search(rf"^vllm:{n}{{.*}} (\S+)$", text, re.M)[1]) for n in names)

    async def _until_open(self, enough: Callable[[float], bool]) -> None:
        async with asyncio.timeout(30):
            while not enough(await self.metric("num_requests_running", "num_requests_waiting")):
                await asyncio.sleep(0.2)


async def first_token(load: Load, seconds: float) -> dict:
    async def sample(span: float) -> list[float]:
        times, end = [], time.perf_counter() + span
        while time.perf_counter() < end:
            times.append(await load.ask("light", 1))
            await asyncio.sleep(0.3)  # or this key would be a busy one too
        return times

    await load.ask("light")
    idle = median(await sample(seconds / 4))
    async with load.busy(other=500 + SLOTS):
        before, began = await load.metric("iteration_tokens_total_count"), time.perf_counter()
        beside = await sample(seconds * 1.5)
        steps = await load.metric("iteration_tokens_total_count") - before
        step = (time.perf_counter() - began) / steps
    return {
        "idle_ms": 1000 * idle,
        "step_ms": 1000 * step,
        "allowed_ms": 1000 * (2 * idle + 2 * step),
        "median_ms": 1000 * median(beside),
        "worst_ms": 1000 * max(beside),
        "samples": len(beside),
    }


async def shares(load: Load, seconds: float) -> dict:
    rates = await load.rates(2 * seconds, heavy=2 * SLOTS, light=2 * SLOTS)
    weight, total = sum(WEIGHTS[key] for key in rates), sum(rates.values())
    return {key: {"due": WEIGHTS[key] / weight, "got": rates[key] / total} for key in rates}


async def cost(load: Load, seconds: float) -> dict:
    """The same requests from one key and from two, in an order that cancels a drift."""
    one, two = {"light": 4 * SLOTS}, {"light": 2 * SLOTS, "other": 2 * SLOTS}
    runs = [sum((await load.rates(seconds, **keys)).values()) for keys in (one, two, two, one)]
    alone, shared = runs[::3], runs[1:3]
    return {"one_key": alone, "two_keys": shared, "cost": 1 - mean(shared) / mean(alone)}


@contextmanager
def server(model: str, flags: list[str]) -> Iterator[int]:
    keys = ",".join(f"{key}:{weight}={key}" for key, weight in WEIGHTS.items())
    own = ["--port", "0", "--named-key", keys, "--slots", str(SLOTS)]
    own += ["--operator", "light"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as sink:
        command = [sys.executable, "-m", "chairlift", "serve", model, *own, "--speculate", "off"]
        with subprocess.Popen([*command, *flags], stderr=sink) as process:
            try:
                while not (found := re.search(r"listening on \S+:(\d+)", log.read_text())):
                    if process.poll() is not None:
                        raise SystemExit(log.read_text())
                    time.sleep(0.1)
                yield int(found[1])
            finally:
                process.kill()


async def measure(port: int, seconds: float) -> dict:
    load = Load(port)
    return {study.__name__: await study(load, seconds) for study in (first_token, shares, cost)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--seconds", type=float, default=14, help="the run takes about 11 times this"
    )
    flags, rest = parser.parse_known_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with server(flags.model, rest) as port:
        figures = asyncio.run(measure(port, flags.seconds))
    print(json.dumps({"environment": environment(), "model": flags.model, **figures}, indent=1))


if __name__ == "__main__":
    main()
