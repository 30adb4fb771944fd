"""One request's work on the server's side is bounded, cancelled, and in nobody else's way."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import itemgetter

import psutil
import pytest
from helpers import eventually
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import HI, C, H, M, serving

from chairlift.files.json import to_json
from chairlift.protocol.encoding import Encoded, encode
from chairlift.protocol.errors import ApiError
from chairlift.server.queue import Queue
from chairlift.server.service import MAX_UNREAD

# A request's variables make it as slow and as large as they like.
GREEDY = """
{%- for a in range(turns or 0) %}{% for b in range(turns) %}{% endfor %}{% endfor %}
{%- set held = ('a' * (letters or 0)) | list %}
{%- if letters %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}
{{- messages[-1].content }}"""
ENDLESS = {"messages": HI, "max_tokens": 1, "chat_template_kwargs": {"turns": 99_999}}
LOW_LIMITS = """
from chairlift.server import preparation
from chairlift.workers import pool
pool.MAX_SECONDS, pool.MAX_MEMORY, preparation.MAX_WORKERS_PER_CLIENT = 1, 2**26, 3
"""
LEAVES = st.none() | st.booleans() | st.integers() | st.text() | st.floats(-1e9, 1e9)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@settings(max_examples=30)
@given(VALUES, st.sampled_from([1, 64, 65, 129]))
def test_json_in_pieces_is_the_same_json(value, times):
    value = {"many": [value] * times}
    assert "".join(encode({"many": iter(value["many"])})) == to_json(value)
    assert "".join(encode(value)) == to_json(value)
    assert "".join(encode({"many": Encoded.of(value["many"])})) == to_json(value)


def test_a_large_echo_is_the_same_streamed_or_whole(server):
    body = {"prompt": [5] * 200, "n": 8, "echo": True, "logprobs": 20, "max_tokens": 1, "seed": 0}
    streamed = (event["choices"][0] for event in server.events(C, **body))
    assert sorted(streamed, key=itemgetter("index")) == server.post(C, **body)["choices"]


def test_no_piece_of_a_large_reply_is_large():
    choice = {"logprobs": {"top_logprobs": [dict.fromkeys("abcdefghij", -1.5)] * 5000}}
    assert max(map(len, encode({"choices": iter([choice] * 3)}))) < 10_000


@pytest.fixture(scope="module")
def greedy(tiny, tmp_path_factory):
    (template := tmp_path_factory.mktemp("greedy") / "template.jinja").write_text(GREEDY)
    flags = "--chat-template", template, "--api-key", "first", "second"
    with serving(tiny, *flags, before=LOW_LIMITS, key="first") as server:
        yield server
        assert "Traceback" not in server.log


def busy_workers(server, count):
    def found():
        (fork_server,) = psutil.Process(server.process.pid).children()
        busy = [w for w in fork_server.children() if w.status() == psutil.STATUS_RUNNING]
        return len(busy) == count and [busy]

    return eventually(found)[0]


def is_answered(server, key="first"):
    body = {"messages": HI, "max_tokens": 1}
    return server.http.post(H, json=body, headers={"Authorization": f"Bearer {key}"}).is_success


@pytest.mark.parametrize(
    ("variables", "named"), [({"turns": 99_999}, "1 seconds"), ({"letters": 2**24}, "64 MiB")]
)
def test_a_request_past_the_workers_limits_fails_alone(greedy, variables, named):
    with ThreadPoolExecutor() as pool:
        hard = pool.submit(greedy.post, H, 400, messages=HI, chat_template_kwargs=variables)
        assert is_answered(greedy)
    error = hard.result()["error"]
    assert error["code"] == "request_too_hard" and named in error["message"]


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, 503), (signal.SIGSTOP, 400)])
def test_a_worker_that_is_killed_or_hangs_fails_one_request(greedy, sent, status):
    with ThreadPoolExecutor() as pool:
        hard = pool.submit(greedy.post, M, status, **ENDLESS)
        busy_workers(greedy, 1)[0].send_signal(sent)
        assert is_answered(greedy)
    assert hard.result()["type"] == "error" and "prepar" in hard.result()["error"]["message"]


def test_a_key_has_its_share_of_workers_and_they_die_when_their_clients_leave(greedy):
    with ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(greedy.connect(H, **ENDLESS))
        workers = busy_workers(greedy, 3)
        assert is_answered(greedy, "second")
    assert not psutil.wait_procs(workers, timeout=30)[1]
    assert is_answered(greedy)
    eventually(lambda: greedy.log.count("status=499") == 5)  # and not 400, for the limit of time


def test_bodies_that_wait_are_bounded_and_each_key_has_room():
    queue, body = Queue(MAX_UNREAD, {"ann": 3, "bob": 1}), 2**23
    with ExitStack() as held:
        for key, count in (("ann", 64), ("bob", 16)):
            for _ in range(count):
                held.enter_context(queue.reserve(key, body))
            with pytest.raises(ApiError, match="full"):
                held.enter_context(queue.reserve(key, 1))
    with queue.reserve("bob", MAX_UNREAD):
        pass
