"""What one client's worst requests do to four streams under a target of 100 ms.

python benchmarks/isolation.py            # every case, in about five minutes
python benchmarks/isolation.py regex GBNF # those whose names have one of these words
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
from embeddings import MINILM, post, server
from tables import report

from chairlift.bench.experiment import Row
from chairlift.models.model import load_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
C, H, R = "/v1/completions", "/v1/chat/completions", "/v1/responses"
ONE, HI = {"prompt": "a", "max_tokens": 1}, [{"role": "user", "content": "Hi"}]
# Goes before the model's template, so that a request can make it as slow and as large as any.
GREEDY_TEMPLATE = (
    "{% for _ in range(turns or 0) %}{% for _ in range(turns) %}{% endfor %}{% endfor %}"
    "{% set _ = ('a' * (letters or 0)) | list %}"
)

# A name, a route, a body, and how many go at once. COPY in a body becomes each copy's number.
Case = tuple[str, str, dict, int]


def hard_requests() -> Iterator[Case]:
    many = ONE | {"prompt": ["a"] * 1024}
    yield "nothing", C, ONE, 1
    yield "1,024 prompts, 100,000 stop ids", C, many | {"stop_token_ids": [5] * 100_000}, 6
    yield "1,024 prompts, 4,096 stop ids", C, many | {"stop_token_ids": [5] * 4096}, 3
    yield "a slow regex, n=32", C, ONE | {"max_tokens": 3, "n": 32, "guided_regex": "a{200000}"}, 1
    slow = ONE | {"max_tokens": 3, "guided_regex": "(a|ab|abc){1,3000}b{100000}"}
    yield "another slow regex, 8 times", C, slow, 8
    full = ONE | {"max_tokens": 8, "n": 8, "guided_regex": "[ab]a{2000000}"}
    yield "a regex that fills its lexer, n=8", C, full, 2
    lark = "start: x\nx: x x x | x x | /[a-z ]/"
    yield "an ambiguous grammar", C, ONE | {"max_tokens": 200, "guided_grammar": lark}, 2
    chain = "".join(f'r{i} ::= "a" r{i + 1}?\n' for i in range(3000))
    gbnf = f'root ::= r0\n{chain}r3000 ::= "z"'
    yield "a chain of 3,000 rules in GBNF", C, ONE | {"guided_grammar": gbnf}, 4
    yield "65,000 blank lines in GBNF", C, ONE | {"guided_grammar": "\n" * 65_000 + "a"}, 4
    yield "30,000 choices", C, ONE | {"guided_choice": [*map(str, range(30_000))]}, 1
    stops = [f"{'a' * 1020}{i}" for i in range(64)]
    yield "1,024 prompts, 64 long stop strings", C, many | {"stop": stops}, 1
    words = {"bad_words": [f"{'a b' * 40}{i}" for i in range(1024)], "n": 128, "max_tokens": 8}
    yield "1,024 bad words, n=128", C, ONE | words, 1
    biased = many | {"logit_bias": dict.fromkeys(range(4096), 1)}
    yield "1,024 prompts, 4,096 biases", C, biased, 1
    yield "262,144 ids to detokenize", "/detokenize", {"tokens": [1000] * 2**18}, 4
    yield "262,144 characters to tokenize", "/tokenize", {"prompt": "\N{SNOWMAN}" * 2**18}, 4
    for count in (2000, 9000):
        schema = {"properties": {f"p{i}": {"type": "null"} for i in range(count)}}
        yield f"a schema of {count:,} properties", C, ONE | {"guided_json": schema}, 1
    patterns = {f"^q{i}": {"type": "null"} for i in range(2000)}
    schema = {"required": [*patterns], "patternProperties": patterns}
    yield "2,000 patterns of properties", C, ONE | {"guided_json": schema}, 2
    echo = {"prompt": [5] * 780, "n": 128, "echo": True, "logprobs": 20}
    yield "2 million echoed logprobs", C, ONE | echo, 1
    yield "8 MB of empty lists", C, ONE | {"extra": [[]] * 2_000_000}, 1
    yield "a million numbers", C, ONE | {"extra": [0] * 1_000_000}, 1
    for name, numbers in (
        ("261 numbers of 4,000 digits", [10**3999] * 261),
        ("37,000 floats", [1 / 3e300] * 37_000),
    ):
        call = {"function": {"name": "f", "arguments": json.dumps({"a": numbers})}}
        called = [*HI, {"role": "assistant", "tool_calls": [call]}]
        yield f"a call with {name}", H, {"messages": called, "max_tokens": 1}, 2
    yield "a prompt of 7,000 tokens", C, ONE | {"prompt": [*range(7000)]}, 1
    yield "8,192 messages", H, {"messages": HI * 8192}, 1
    yield (
        "8,192 messages for Anthropic's API",
        "/v1/messages",
        {"messages": HI * 8192, "max_tokens": 1},
        1,
    )
    tools = [{"type": "function", "name": f"f{i}", "parameters": {}} for i in range(128)]
    forced = {"input": "Hi", "tools": tools, "tool_choice": "required", "max_output_tokens": 9}
    yield "a forced call among 128 tools", R, forced, 1
    yield "2,048 texts, as floats", "/v1/embeddings", {"input": ["up " * 9] * 2048}, 1
    long = {"input": ["up " * 340_000] * 8, "truncate_prompt_tokens": -1}
    yield "8 texts of a million characters", "/v1/embeddings", long, 1


def unbounded_requests() -> Iterator[Case]:
    """Those that no check was written for: only the design stands between them and the streams."""
    chat = {"messages": HI, "max_tokens": 1}
    yield "8 templates that never end", H, chat | {"chat_template_kwargs": {"turns": 99_999}}, 8
    huge = {"chat_template_kwargs": {"letters": 400_000_000}}
    yield "a template that needs 3 GB", H, chat | huge, 1
    yield "600,000 keys in one object", C, ONE | {"extra": dict.fromkeys(range(600_000), 0)}, 1
    yield "400 requests at once", H, chat, 400
    yield "2.6 million ids in 1,024 prompts", C, ONE | {"prompt": [[7] * 2600] * 1024}, 1
    echoed = {"input": "Hi", "max_output_tokens": 1, "stream": True}
    numbers = {"a": [[10**3999] * 1900, *[0] * 64]}
    yield "8 MB of numbers to echo in a response", R, echoed | {"metadata": numbers}, 2
    item = {"role": "user", "content": "Hi", "extra": [[1 / 3e300] * 14]}
    stored = {"input": [item] * 6000, "truncate_prompt_tokens": 9}
    yield "6,000 items to store", R, echoed | stored, 2
    stops = [f"{' the' * 250}{i}" for i in range(64)]
    wide = {"n": 128, "max_tokens": 16, "logprobs": True, "top_logprobs": 20, "stream": True}
    yield "128 streamed choices with logprobs and stop strings", H, chat | wide | {"stop": stops}, 1
    choices = [f"COPY {i}" for i in range(15_000)]
    yield "16 different large grammars", C, ONE | {"guided_choice": choices}, 16
    nested = 'root ::= (("a" | "b"){1,900} "c"){1,900}'
    yield "nested counts in GBNF", C, ONE | {"max_tokens": 20, "guided_grammar": nested}, 2
    sets = {
        f"d{i}": {"type": "array", "uniqueItems": True, "items": {"$ref": f"#/$defs/d{i + 1}"}}
        for i in range(600)
    }
    schema = {"$defs": sets | {"d600": {"type": "null"}}, "$ref": "#/$defs/d0"}
    yield "sets within sets, 600 deep, n=64", C, ONE | {"n": 64, "guided_json": schema}, 1
    schema = {"const": "a" * 60 + "!", "not": {"pattern": r"^(a|aa)+\1$"}}
    checked = {"n": 32, "max_tokens": 80, "guided_json": schema}
    yield "32 answers that are slow to validate", C, ONE | checked, 1


async def beside_streams(port: int, path: str, bodies: list[bytes], patience: float) -> Row:
    async def send(body: bytes) -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        status = 499
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(patience):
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
    sent = asyncio.gather(*map(send, bodies))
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


def measure(cases: list[Case], threads: int | None, patience: float) -> Iterator[Row]:
    with tempfile.NamedTemporaryFile("w", suffix=".jinja") as template:
        template.write(GREEDY_TEMPLATE + load_model(MODEL).template.sources["default"])
        template.flush()
        flags = ["--max-gap-ms", 100, "--speculate", "off"]
        flags += ["--chat-template", template.name]
        if threads:
            flags += ["--threads", threads]
        with server("-m", "chairlift", "serve", MODEL, MINILM, *flags) as port:
            for name, path, body, copies in cases:
                text = json.dumps(body)
                bodies = [text.replace("COPY", str(copy)).encode() for copy in range(copies)]
                yield {"request": name} | asyncio.run(beside_streams(port, path, bodies, patience))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="in the names of the cases to run (default: all)")
    parser.add_argument("--patience", type=float, default=12, help="seconds until a client leaves")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    every = chain(hard_requests(), unbounded_requests())
    cases = [case for case in every if any(word in case[0] for word in flags.words or [""])]
    if not cases:
        parser.error("no case has such a name")
    report(list(measure(cases, flags.threads, flags.patience)), flags.out)


if __name__ == "__main__":
    main()
