"""One request's work on the server's side is bounded, cancelled, and in nobody else's way."""

import asyncio
import json
import threading
from contextlib import ExitStack
from operator import itemgetter

import pytest
from dialects import Player
from helpers import eventually
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import HI, C, H, serving

from chairlift import SamplingParams
from chairlift.cancellation import Cancelled, run_until
from chairlift.files.json import to_json
from chairlift.protocol.errors import ApiError
from chairlift.server import codec
from chairlift.server.queue import Queue
from chairlift.server.service import MAX_UNREAD
from chairlift.server.workers import Workers
from chairlift.text.grammar import answer_rule

LEAVES = st.none() | st.booleans() | st.integers() | st.text() | st.floats(-1e9, 1e9)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@settings(max_examples=30)
@given(VALUES, st.sampled_from([1, 64, 65, 129]))
def test_json_in_pieces_is_the_same_json(value, times):
    value = {"many": [value] * times}
    assert "".join(codec.encode({"many": iter(value["many"])})) == to_json(value)
    assert "".join(codec.encode(value)) == to_json(value)
    assert codec._CountingDecoder().decode(json.dumps(value, indent=1)) == value


@given(st.text("01 ,\n-.[]", max_size=8), st.sampled_from([0, 16383, 16384, 16385]))
@settings(max_examples=60)
def test_ids_are_read_or_refused_as_the_json_module_would(middle, before):
    def read(decoder):
        try:
            return decoder.decode(f"[{'7,' * before}{middle}8]")
        except ValueError:
            return None

    assert read(codec._CountingDecoder()) == read(json.JSONDecoder())


@pytest.mark.parametrize(
    ("tail", "named"), [("NaN]", "NaN"), ("[" * 64 + "]" * 65, "64 levels"), ("]", "not valid")]
)
def test_a_large_body_is_refused_as_a_small_one_is(tail, named):
    for count in (1, 70_000):
        with pytest.raises(ApiError, match=named):
            codec.decode(f"[{'0,' * count}{tail}".encode())


def test_a_large_echo_is_the_same_streamed_or_whole(server):
    body = {"prompt": [5] * 200, "n": 8, "echo": True, "logprobs": 20, "max_tokens": 1, "seed": 0}
    streamed = (event["choices"][0] for event in server.events(C, **body))
    assert sorted(streamed, key=itemgetter("index")) == server.post(C, **body)["choices"]


def test_no_piece_of_a_large_reply_is_large():
    choice = {"logprobs": {"top_logprobs": [dict.fromkeys("abcdefghij", -1.5)] * 5000}}
    assert max(map(len, codec.encode({"choices": iter([choice] * 3)}))) < 10_000


def test_long_work_ends_when_its_client_has_left(tiny):
    api, gone = Player(tiny).api, threading.Event()
    gone.set()
    for work in (
        lambda: codec.decode(json.dumps([0] * 70_000).encode()),
        lambda: codec.parts(iter(lambda: "endless", None)),
        lambda: api.open(C, {"prompt": ["a"] * 1024}),
        lambda: api.tokenize({"messages": HI}),
        lambda: api.tokenize({"prompt": "a"}),
        lambda: answer_rule(SamplingParams(json_schema={"required": ["unheard of"]})),
        lambda: answer_rule(SamplingParams(regex="unheard +of")),
    ):
        with pytest.raises(Cancelled):
            run_until(gone, work)
    assert api.tokenize({"messages": HI}) == Player(tiny).api.tokenize({"messages": HI})


def test_clients_that_leave_endless_templates_behind_free_their_threads(tiny, tmp_path):
    loops = "{% for a in range(n) %}{% for b in range(n) %}{{ '' * b }}{% endfor %}{% endfor %}"
    (template := tmp_path / "template.jinja").write_text(
        "{% if n %}{{ begun() }}" + loops + "{% endif %}{{ messages[-1].content }}"
    )
    before = """
import os
from chairlift.text import chat
chat.MAX_SECONDS = 1e9
chat._ENVIRONMENT.globals["begun"] = lambda: os.write(2, b"begun\\n")
"""
    with serving(tiny, "--chat-template", template, before=before) as server:
        for count in range(1, 7):  # more than may run at once
            with server.connect(H, messages=HI, chat_template_kwargs={"n": 99_999}):
                eventually(lambda count=count: server.log.count("begun") == count)
        assert server.post(H, messages=HI, max_tokens=1)["usage"]["completion_tokens"] == 1
        assert "Traceback" not in server.log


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


def test_work_waits_only_for_its_like_and_is_dropped_when_cancelled():
    async def main():
        workers, release, begun = Workers(), threading.Event(), []

        def hang(kind, size):
            work = workers.run(kind, size, lambda: begun.append(size) or release.wait())
            return asyncio.create_task(work)

        hanging = [hang("a", size) for size in [2**23] * 6 + [100] * 3]
        try:
            for kind, size in (("a", 100), ("a", 2**16), ("b", 2**23)):
                assert await asyncio.wait_for(workers.run(kind, size, lambda: 7), 60) == 7
            for task in hanging:
                task.cancel()
            await asyncio.wait(hanging)
        finally:
            release.set()
        await workers.run("a", 2**23, int)
        assert begun.count(2**23) < 6 and begun.count(100) == 3

    asyncio.run(main())
