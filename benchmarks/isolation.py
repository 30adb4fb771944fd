"""What one client's worst requests do to four streams under a target of 100 ms.

python benchmarks/isolation.py
"""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from embeddings import MINILM, post, server
from tables import report

from chairlift.bench.experiment import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
C, H, R = "/v1/completions", "/v1/chat/completions", "/v1/responses"
PATIENCE = 20  # seconds, after which the client leaves


def hard_requests() -> Iterator[tuple[str, str, dict, int]]:
    """Each with its route, and how many go at once."""
    one, hi = {"prompt": "a", "max_tokens": 1}, [{"role": "user", "content": "Hi"}]
    many = one | {"prompt": ["a"] * 1024}
    yield "nothing", C, one, 1
    yield "1,024 prompts, 100,000 stop ids", C, many | {"stop_token_ids": [5] * 100_000}, 6
    yield "1,024 prompts, 4,096 stop ids", C, many | {"stop_token_ids": [5] * 4096}, 3
    yield "a slow regex, n=32", C, one | {"max_tokens": 3, "n": 32, "guided_regex": "a{200000}"}, 1
    slow = one | {"max_tokens": 3, "guided_regex": "(a|ab|abc){1,3000}b{100000}"}
    yield "another slow regex, 8 times", C, slow, 8
    full = one | {"max_tokens": 8, "n": 8, "guided_regex": "[ab]a{2000000}"}
    yield "a regex that fills its lexer, n=8", C, full, 2
    lark = "start: x\nx: x x x | x x | /[a-z ]/"
    yield "an ambiguous grammar", C, one | {"max_tokens": 200, "guided_grammar": lark}, 2
    chain = "".join(f'r{i} ::= "a" r{i + 1}?\n' for i in range(3000))
    gbnf = f'root ::= r0\n{chain}r3000 ::= "z"'
    yield "a chain of 3,000 rules in GBNF", C, one | {"guided_grammar": gbnf}, 4
    yield "65,000 blank lines in GBNF", C, one | {"guided_grammar": "\n" * 65_000 + "a"}, 4
    yield "30,000 choices", C, one | {"guided_choice": [*map(str, range(30_000))]}, 1
    stops = [f"{'a' * 1020}{i}" for i in range(64)]
    yield "1,024 prompts, 64 long stop strings", C, many | {"stop": stops}, 1
    words = {"bad_words": [f"{'a b' * 40}{i}" for i in range(1024)], "n": 128, "max_tokens": 8}
    yield "1,024 bad words, n=128", C, one | words, 1
    biased = many | {"logit_bias": dict.fromkeys(range(4096), 1)}
    yield "1,024 prompts, 4,096 biases", C, biased, 1
    yield "262,144 ids to detokenize", "/detokenize", {"tokens": [1000] * 2**18}, 4
    yield "262,144 characters to tokenize", "/tokenize", {"prompt": "\N{SNOWMAN}" * 2**18}, 4
    for count in (2000, 9000):
        schema = {"properties": {f"p{i}": {"type": "null"} for i in range(count)}}
        yield f"a schema of {count:,} properties", C, one | {"guided_json": schema}, 1
    patterns = {f"^q{i}": {"type": "null"} for i in range(2000)}
    schema = {"required": [*patterns], "patternProperties": patterns}
    yield "2,000 patterns of properties", C, one | {"guided_json": schema}, 2
    echo = {"prompt": [5] * 780, "n": 128, "echo": True, "logprobs": 20}
    yield "2 million echoed logprobs", C, one | echo, 1
    yield "8 MB of empty lists", C, one | {"extra": [[]] * 2_000_000}, 1
    yield "a million numbers", C, one | {"extra": [0] * 1_000_000}, 1
    for name, numbers in (
        ("261 numbers of 4,000 digits", [10**3999] * 261),
        ("37,000 floats", [1 / 3e300] * 37_000),
    ):
        call = {"function": {"name": "f", "arguments": json.dumps({"a": numbers})}}
        called = [*hi, {"role": "assistant", "tool_calls": [call]}]
        yield f"a call with {name}", H, {"messages": called, "max_tokens": 1}, 2
    yield "a prompt of 7,000 tokens", C, one | {"prompt": [*range(7000)]}, 1
    yield "8,192 messages", H, {"messages": hi * 8192}, 1
    yield (
        "8,192 messages for Anthropic's API",
        "/v1/messages",
        {"messages": hi * 8192, "max_tokens": 1},
        1,
    )
    tools = [{"type": "function", "name": f"f{i}", "parameters": {}} for i in range(128)]
    forced = {"input": "Hi", "tools": tools, "tool_choice": "required", "max_output_tokens": 9}
    yield "a forced call among 128 tools", R, forced, 1
    yield "2,048 texts, as floats", "/v1/embeddings", {"input": ["up " * 9] * 2048}, 1
    long = {"input": ["up " * 340_000] * 8, "truncate_prompt_tokens": -1}
    yield "8 texts of a million characters", "/v1/embeddings", long, 1


async def beside_streams(port: int, path: str, body: bytes, copies: int) -> Row:
    async def send() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        status = 499
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(PATIENCE):
                status = int((await reader.readline()).split()[1])
                while await reader.read(2**20):
                    pass
        writer.close()
        return status

    def stream(times: list[float]) -> asyncio.Task:
        body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        heard = lambda _: times.append(time.perf_counter())  # noqa: E731
        return asyncio.create_task(post(port, C, iter([body | {"logprobs": 0}]), heard))

    heard: list[list[float]] = [[] for _ in range(4)]
    streams, waits = [stream(times) for times in heard], []
    await asyncio.sleep(1)
    sent = asyncio.gather(*(send() for _ in range(copies)))
    while not sent.done() or len(waits) < 5:
        began = time.perf_counter()
        await post(port, C, iter([{"prompt": "b", "max_tokens": 1}]))
        waits.append(time.perf_counter() - began)
        await asyncio.sleep(0.2)
    ended = time.perf_counter()
    for task in streams:
        task.cancel()
    gap = max(np.diff([*times, ended]).max() for times in heard)
    return {"status": max(sent.result()), "gap_ms": 1000 * gap, "wait_ms": 1000 * max(waits)}


def measure() -> Iterator[Row]:
    flags = "--weights", "int8", "--max-gap-ms", 100, "--speculate", "off"
    with server("-m", "chairlift", "serve", MODEL, MINILM, *flags) as port:
        for name, path, body, copies in hard_requests():
            content = json.dumps(body).encode()
            yield {"request": name} | asyncio.run(beside_streams(port, path, content, copies))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    report(list(measure()), parser.parse_args().out)
