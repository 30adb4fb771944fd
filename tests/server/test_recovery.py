"""Pauses, silent connections and the server's own troubles: it recovers, or it exits."""

import json
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
from helpers import eventually
from servers import HI, C, H, M, serving

# A request's seed chooses the trouble. A held step lasts until a file is gone.
TROUBLES = """
import os, time
import chairlift.server.silence
from chairlift.backends.native.backend import NativeBackend
from chairlift.engine.session import AsyncSession
from chairlift.protocol.chat import ChatWriter
from chairlift.protocol.messages.reply import MessagesWriter

chairlift.server.silence.UNREAD_SECONDS = 1
run = NativeBackend.run
def held(*arguments):
    while os.path.exists({hold!r}):
        open({hold!r} + ".reached", "w").close()
        time.sleep(0.01)
    return run(*arguments)
NativeBackend.run = held

ERRORS = [lambda: OSError(24, "Too many open files"), MemoryError, lambda: KeyError("hush")]
def failing(kind, name):
    method = getattr(kind, name)
    def call(self, *arguments):
        if seed := self.requests[0].params.seed:
            raise ERRORS[seed - 1]()
        return method(self, *arguments)
    setattr(kind, name, call)
for kind in (ChatWriter, MessagesWriter):
    for name in ("reply_text", "closing"):
        failing(kind, name)

outputs = AsyncSession.outputs
async def lagging(self):
    taken = await outputs(self)
    while any(request.params.cache_salt == "lag" for request in self.open):
        taken += await outputs(self)
    return taken
AsyncSession.outputs = lagging
"""


@pytest.fixture(scope="module")
def hold(tmp_path_factory):
    return tmp_path_factory.mktemp("hold") / "hold"


@pytest.fixture(scope="module")
def troubled(tiny, hold):
    flags = ["--api-key", "k", "--keep-alive", 1, "--stall-timeout", 1.5]
    with serving(tiny, *flags, before=TROUBLES.format(hold=str(hold)), key="k") as server:
        server.http.headers["Connection"] = "close"  # or it might reuse one that is being closed
        yield server


def held_request(server, pool, hold):
    (reached := hold.with_suffix(".reached")).unlink(missing_ok=True)
    hold.touch()
    reply = pool.submit(server.http.post, C, json={"prompt": "a", "max_tokens": 2})
    eventually(reached.exists)
    return reply


@pytest.mark.slow
def test_a_pause_is_not_a_stuck_step(troubled, hold):
    with ThreadPoolExecutor() as pool:
        reply = held_request(troubled, pool, hold)
        troubled.process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        troubled.process.send_signal(signal.SIGCONT)
        status = troubled.http.get("/health").status_code
        hold.unlink()
        assert status == reply.result().status_code == 200


@pytest.mark.slow
def test_a_slow_step_that_ends_is_forgiven(troubled, hold):
    with ThreadPoolExecutor() as pool:
        status = held_request(troubled, pool, hold).result().status_code
        health = troubled.http.get("/health").status_code
        hold.unlink()
    assert status == health == 503
    eventually(lambda: troubled.http.get("/health").status_code == 200)
    assert troubled.post(C, prompt="a")["choices"]


def is_closed(connection, dribble=b""):
    """Reads whatever has come."""
    connection.setblocking(False)
    try:
        connection.send(dribble)
        return not connection.recv(2**16)
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


def test_connections_that_bring_no_request_are_closed(troubled):
    health, half = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n", b"GET /health HTTP/1.1\r\nHo"
    keyless = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999\r\n\r\n"
    cases = [(b"", b""), (half, b""), (health + half, b"o"), (half, b"o"), (keyless, b" ")]
    with ExitStack() as stack:
        connections = {stack.enter_context(troubled.socket()): case for case in cases}
        for connection, (first, _) in connections.items():
            connection.sendall(first)
        eventually(
            lambda: {is_closed(c, more) for c, (_, more) in connections.items()} == {True}, 30
        )


def test_a_reader_that_lags_gets_the_text_before_an_error(troubled):
    cut_off = {"guided_json": {"const": "a" * 60 + "z"}, "stop": "z", "max_tokens": 99}
    body = {"prompt": "a", "stream": True, "cache_salt": "lag"} | cut_off
    frames = troubled.http.post(C, json=body).text.split("\n\n")
    *chunks, last = (json.loads(frame.removeprefix("data: ")) for frame in frames[:-1])
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    assert text.startswith('"' + "a" * 30) and "error" in last


@pytest.mark.slow
def test_a_reply_that_is_never_read_gives_its_socket_back(troubled):
    def is_open():
        theirs = psutil.Process(troubled.process.pid).net_connections()
        return any(each.raddr == deaf.getsockname() for each in theirs)

    with troubled.connect(C, prompt=[1] * 900, echo=True, logprobs=20, n=32, max_tokens=1) as deaf:
        assert b" 200 " in deaf.recv(100)
        eventually(lambda: not is_open(), 30)


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("path", [H, M])
def test_the_servers_own_troubles_get_503(troubled, path, seed):
    body = {"messages": HI, "max_tokens": 1, "seed": seed}
    cause = ["Too many open files", "MemoryError", "KeyError"][seed - 1]
    assert troubled.post(path, 503, **body)["error"]["message"].endswith(cause)
    streamed = troubled.http.post(path, json=body | {"stream": True}).text
    assert f"could not answer: {cause}" in streamed
    assert "hush" not in streamed + troubled.log
    assert troubled.post(path, **body | {"seed": 0})


@pytest.mark.parametrize(
    "before",
    [pytest.param("import sys; sys.modules['uvloop'] = None", marks=pytest.mark.slow), ""],
    ids=["asyncio", "uvloop"],
)
def test_silent_connections_make_room_when_descriptors_run_out(tiny, before):
    def few():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    def answered():
        with suppress(OSError), server.connect(H, messages=HI, max_tokens=1) as connection:
            status = connection.recv(100)[9:12]
            assert status in (b"200", b"503", b"")
            return status == b"200"

    with serving(tiny, before=before, setup=few) as server, ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(server.socket())
        eventually(answered)  # in half the time for which they might otherwise stay
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_cutting_the_mapped_weights_ends_the_server_with_the_cause(tiny, tmp_path):
    with serving(tiny, "--cache-dir", tmp_path):
        (path,) = eventually(lambda: [*tmp_path.glob("*.chairlift-weights")])
    with serving(tiny, "--cache-dir", tmp_path) as server:
        path.chmod(0o600)
        os.truncate(path, 0)
        server.post(C, 503, prompt="a")
        assert server.process.wait(60) == 1 and f"{path} was changed" in server.log
