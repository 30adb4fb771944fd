"""Clients that leave, stall and flood; engines that fail; and the end of the process."""

import asyncio
import http.client
import json
import random
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
from helpers import ROOT, case, eventually, greedy, random_prompts
from servers import HI, SLOW, C, H, M, R, serving

from chairlift import LLM

LONG = {"prompt": "Hello", "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(tiny):
    before = SLOW + "import chairlift.server.reply as r; r.PING_SECONDS = 0.2"
    flags = [
        "--slots",
        2,
        "--max-queue",
        2,
        "--prefill-budget",
        1,
        "--api-key",
        "k",
        "--speculate",
        "off",
    ]
    with serving(tiny, *flags, before=before, key="k") as server:
        yield server
        assert "Traceback" not in server.log


def running(server, count):
    eventually(lambda: server.metric("num_requests_running") == count)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hi", [5] * 1000], ids=["decoding", "prefilling"])
def test_leaving_frees_everything(narrow, stream, prompt):
    before = narrow.metric("generation_tokens_total")
    with narrow.connect(C, **LONG | {"prompt": prompt}, n=2, stream=stream):
        running(narrow, 2)
        with narrow.connect(C, **LONG, stream=stream):
            eventually(lambda: narrow.metric("num_requests_waiting") == 1)
        eventually(lambda: narrow.metric("num_requests_waiting") == 0)
        assert narrow.metric("num_requests_running") == 2
    eventually(narrow.idle)
    assert narrow.metric("generation_tokens_total") - before < (1000 if prompt == "Hi" else 1)


def test_a_waiting_stream_gets_comments_and_the_excess_gets_429(narrow):
    with narrow.connect(C, **LONG, n=2) as first:
        running(narrow, 2)
        with narrow.http.stream("POST", C, json={"prompt": "a", "n": 2, "stream": True}) as waiting:
            lines = filter(None, waiting.iter_lines())
            assert next(lines).startswith(":") and next(lines).startswith(":")
            with pytest.raises(openai.RateLimitError) as refused:
                narrow.sdk.completions.create(model="m", prompt="a")
            assert refused.value.response.headers["retry-after"] == "1"
            assert narrow.http.get("/health").status_code == 200
            first.close()
            assert list(lines)[-1] == "data: [DONE]"
    assert "queue" in narrow.post(C, 400, prompt="a", n=5)["error"]["message"]


@pytest.mark.slow
def test_an_idle_connection_stays_open(narrow):
    connection = http.client.HTTPConnection("127.0.0.1", narrow.port)
    for pause in (20, 0):
        connection.request("GET", "/health")
        assert connection.getresponse().read()
        time.sleep(pause)


def test_a_client_that_stops_reading_holds_up_nobody(tiny):
    with (
        serving(tiny) as server,
        server.connect(C, **LONG, n=128, logprobs=20, stream=True) as deaf,
    ):
        eventually(lambda: server.metric("generation_tokens_total"))
        assert server.post(C, prompt="a", priority=-1)["choices"]
        eventually(server.idle)
        assert server.metric("generation_tokens_total") < 40_000
        response = http.client.HTTPResponse(deaf)
        response.begin()
        assert b"not read" in response.read()[-200:]


def test_a_small_pool_refuses_or_finishes_and_preempts_harmlessly(tiny):
    with serving(tiny, "--kv-cache-tokens", 512) as server, LLM(tiny) as llm:
        assert "512" in server.post(C, 400, prompt=[9] * 1000, max_tokens=4)["error"]["message"]
        for length in range(495, 514):
            server.post(C, 200 if length < 512 else 400, prompt=[9] * length, max_tokens=4)
        prompts = random_prompts(range(100, 108))
        settings = {"ignore_eos": True, "frequency_penalty": 0.5}
        events = server.events(C, prompt=prompts, max_tokens=200, temperature=0, **settings)
        for result in llm.generate(prompts, greedy(200, **settings)):
            own = (e["choices"][0] for e in events if e["choices"][0]["index"] == result.index)
            assert "".join(choice["text"] for choice in own) == result.text
        assert server.metric("num_preemptions_total") and server.idle()


@pytest.mark.slow
def test_a_thousand_at_once_with_a_third_leaving(tiny):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rng = random.Random(0)
    prompts = random_prompts([rng.randint(1, 100) for _ in range(1000)])
    with LLM(tiny, slots=1, prefix_cache=False) as llm:
        solo = [result.text for result in llm.generate(prompts, greedy(40))]

    async def one(server, client, prompt, expected):
        body = {"model": "m", "prompt": prompt, "max_tokens": 40, "temperature": 0}
        if rng.random() < 1 / 3:
            _, writer = await asyncio.open_connection("127.0.0.1", server.port)
            writer.write(server.request_bytes(C, **body, stream=rng.random() < 0.5))
            await asyncio.sleep(rng.random())
            writer.close()
        else:
            assert (await client.completions.create(**body)).choices[0].text == expected

    async def flood(server):
        async with openai.AsyncOpenAI(**server.sdk_options, timeout=200) as client:
            await asyncio.gather(
                *(one(server, client, *pair) for pair in zip(prompts, solo, strict=True))
            )

    with serving(tiny, "--kv-cache-tokens", 1024) as server:
        sizes = []
        for _ in range(2):
            asyncio.run(flood(server))
            eventually(server.idle)
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
        assert sizes[1] < sizes[0] + 40e6 and "Traceback" not in server.log


FAULT = """
import time
from chairlift.backends.native.backend import NativeBackend
run = NativeBackend.run
def faulty(self, batch, seconds):
    if len(batch.slots) == 2:
        {}
    return time.sleep(0.01) or run(self, batch, seconds)
NativeBackend.run = faulty
"""


def two_in_flight(server, pool, **changes):
    def streamed():
        return list(
            server.sdk.completions.create(model="m", prompt="a", stream=True, extra_body=LONG)
        )

    return pool.submit(streamed), pool.submit(server.http.post, C, json=LONG | changes)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("{}['hush']", "the engine failed: KeyError: 'hush'"),
        pytest.param("time.sleep(999)", "the engine has been stuck", marks=pytest.mark.slow),
    ],
)
def test_a_broken_engine_gives_errors_and_exits_with_1(tiny, fault, cause):
    with (
        serving(tiny, "--stall-timeout", 1, before=FAULT.format(fault)) as server,
        ThreadPoolExecutor() as pool,
    ):
        feed = pool.submit(server.http.get, "/live")
        streamed, whole = two_in_flight(server, pool)
        assert isinstance(streamed.exception(), openai.APIError)
        assert whole.result().status_code == 503
        for said in (str(streamed.exception()), whole.result().text):
            assert "engine" in said and "hush" not in said  # it could be of another's request
        assert server.process.wait(60) == 1 and "hush" not in feed.result().text
        assert server.log.splitlines()[-1].startswith(f"chairlift: {cause}")


def test_a_stream_that_fails_ends_in_its_apis_way(tiny):
    endless = {"max_tokens": 900, "ignore_eos": True}
    with serving(tiny, before=FAULT.format("1 / 0")) as server, ThreadPoolExecutor() as pool:
        response = pool.submit(server.named_events, R, input="Hi", **endless)
        message = server.named_events(M, messages=HI, **endless)[-1]
        failed = response.result()[-1]
        assert failed["type"] == "response.failed" and message["type"] == "error"
        assert failed["response"]["error"]["message"] == message["error"]["message"]
        eventually(lambda: server.log.count("status=503") == 2)


def test_sigterm_lets_short_requests_finish_and_ends_the_rest(tiny):
    loops = "{% for _ in range(turns or 0) %}" * 2 + "{% endfor %}" * 2
    flags = "--speculate", "off", "--chat-template", loops
    with serving(tiny, *flags, before=SLOW) as server, ThreadPoolExecutor() as pool:
        endless = {"messages": HI, "chat_template_kwargs": {"turns": 99_999}}
        in_a_worker = pool.submit(server.post, H, 503, **endless)
        long, short = two_in_flight(server, pool, max_tokens=100)
        running(server, 2)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert server.post(C, 503, prompt="a")["error"]["code"] == "shutting_down"
        assert json.loads(short.result().text)["usage"]["completion_tokens"] == 100
        server.process.send_signal(signal.SIGTERM)  # cuts the grace period short
        assert "shutting down" in str(long.exception())
        assert in_a_worker.result()["error"]["code"] == "shutting_down"
        assert server.process.wait(60) == 0 and "Traceback" not in server.log


@pytest.mark.parametrize("many", [{"n": 17}, case({"prompt": ["a"] * 17}, quick=False)])
def test_a_small_request_does_not_wait_for_one_with_many_choices(tiny, many):
    with serving(tiny, "--slots", 2, before=SLOW) as server, server.connect(C, **LONG | many):
        eventually(lambda: server.metric("num_requests_waiting") == 15)
        server.post(C, prompt="b", max_tokens=1)
        assert server.metric("num_requests_waiting") >= 15


@pytest.mark.slow
def test_a_short_soak(tiny):
    script = ROOT / "benchmarks/soak.py"
    subprocess.run([sys.executable, script, "--model", tiny, "--minutes", "0.1"], check=True)


@pytest.mark.slow
def test_no_request_drawn_from_the_spec_causes_a_server_error(tiny, tmp_path):
    with serving(tiny, "--max-model-len", 128) as server:
        flags = ["--checks", "not_a_server_error", "--max-examples", "50", "--seed", "0"]
        program = Path(sys.executable).with_name("schemathesis")
        subprocess.run(
            [program, "run", f"{server.url}/openapi.json", *flags], check=True, cwd=tmp_path
        )
        assert "Traceback" not in server.log and server.http.get("/health").status_code == 200
