"""No field of a reply, a metric or a feed tells one client what another has sent."""

import json
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from guesses import SECRET, cached_tokens, guessed
from helpers import eventually
from servers import C, H, M, R, serving

KEYS = ["--named-key", "ann=a,ann=a2,bob=b,root=r", "--api-key", "first", "second"]
COUNTING = """
import sys
from chairlift.grammar.compiler import Compiler
compile = Compiler._compile
Compiler._compile = lambda *given: print("compiling", file=sys.stderr) or compile(*given)
"""


@contextmanager
def keyless(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def team(tiny):
    flags = ["--operator", "root", "--prefill-budget", 16, "--prefix-cache-tokens", 1024]
    with serving(tiny, *KEYS, *flags, before=COUNTING, key="r") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def http(team):
    with keyless(team) as http:
        yield http


@pytest.mark.parametrize(("sender", "guesser"), [("a", "b"), ("first", "second")])
def test_a_hundred_guesses_find_nothing(http, sender, guesser):
    assert [cached_tokens(http, sender, SECRET) for _ in range(2)] == [0, 64]
    assert guessed(http, guesser) == []


def test_no_client_pushes_another_out_of_the_cache(http):
    """Or what it had lost would tell it the length of the other's prompt."""
    cached_tokens(http, "b", 12)
    for token in range(5):
        body = {"prompt": [token] * 1000, "max_tokens": 1}
        assert http.post(C, json=body, headers={"x-api-key": "first"}).status_code == 200
    assert cached_tokens(http, "b", 12) == 64


def test_keys_of_one_name_have_one_cache(http):
    cached_tokens(http, "a", 11)
    assert cached_tokens(http, "a2", 11) == 64


def test_clients_that_trust_each_other_can_share(tiny):
    with serving(tiny, *KEYS, "--share-prefix-cache") as server, keyless(server) as http:
        cached_tokens(http, "a", SECRET)
        assert guessed(http, "b") == [SECRET]


@pytest.mark.parametrize("path", [H, R, M])
@pytest.mark.parametrize("salt", [None, "ann"])
def test_a_reply_is_the_same_whether_or_not_another_has_asked(http, path, salt):
    said = [{"role": "user", "content": path * 9}]
    body = {"input": said, "max_output_tokens": 1} if path == R else {"messages": said}
    body |= {"max_tokens": 1, "temperature": 0, "cache_salt": salt}
    first, again, other = (
        http.post(path, json=body, headers={"x-api-key": key}).json()["usage"] for key in "aab"
    )
    assert first == other != again


# A tiny model computes as quickly as a disk reads, so it would never read.
READING = """
from chairlift.scheduling.cost import CostModel
CostModel.recompute = lambda *_: 1e9
"""


def test_on_disk_a_cache_follows_its_name_or_its_key(tiny, tmp_path):
    with serving(tiny, *KEYS, "--prefix-cache-dir", tmp_path) as server, keyless(server) as http:
        for key in ("a", "first"):
            cached_tokens(http, key, SECRET)
        eventually(lambda: len([*tmp_path.rglob("*.chairlift-prefix")]) == 4)
    changed = ["--named-key", "bob=a,ann=new", "--api-key", "second", "first"]
    with (
        serving(tiny, *changed, "--prefix-cache-dir", tmp_path, before=READING) as server,
        keyless(server) as http,
    ):
        assert guessed(http, "a") == guessed(http, "second") == []
        assert [cached_tokens(http, key, SECRET) for key in ("new", "first")] == [64, 64]


def test_a_schema_is_compiled_again_for_another_client(team, http):
    """Or a quick answer would confirm a guess at it."""
    counts = []
    for key in ("a", "a2", "b"):
        body = {"prompt": "a", "max_tokens": 1, "guided_json": {"enum": ["a secret", 1]}}
        assert http.post(C, json=body, headers={"x-api-key": key}).status_code == 200
        counts.append(team.log.count("compiling"))
    assert counts == [1, 1, 2]


def test_only_an_operator_reads_the_metrics(http):
    replies = {key: http.get("/metrics", headers={"x-api-key": key}) for key in ("", "b", "r")}
    assert [reply.status_code for reply in replies.values()] == [401, 403, 200]
    assert "--operator bob" in replies["b"].text and 'key="ann"' in replies["r"].text


def test_a_feed_shows_a_client_only_its_own_requests(http):
    with http.stream("GET", "/live", headers={"x-api-key": "b"}) as feed:
        frames = map(json.loads, feed.iter_lines())
        idle = next(frames)
        body = {"seed": idle["seeds"][0], "ignore_eos": True}
        long = body | {"prompt": "a" * 71, "max_tokens": 900, "n": 3, "stream": True}
        with http.stream("POST", C, json=long, headers={"x-api-key": "a"}) as running:
            lines = running.iter_lines()
            next(line for line in lines if line.startswith("data"))
            for _ in range(2):
                assert next(frames) | {"now": 0} == idle | {"now": 0}
            short = body | {"prompt": "b" * 20, "max_tokens": 2}
            http.post(C, json=short, headers={"x-api-key": "b"})
        steps, marks = [], []
        while sum(step["output"] for step in steps) < 2:
            frame = next(frames)
            steps, marks = steps + frame["steps"], marks + frame["marked"]
            assert frame["running"] + frame["waiting"] <= 1
            assert frame["kv_usage"] is frame["in_step"] is None
    assert {tuple(work) for step in steps for work in step["work"]} == {
        (0, 0, "prefill"),
        (0, 0, "decode"),
    }
    assert {name for step in steps for name in step} == {
        "start",
        "end",
        "work",
        "output",
        "sampled",
    }
    mark = {"request": 0, "seed": body["seed"], "choice": 0, "read": None, "prompt": 20, "limit": 2}
    assert marks and all(each == mark for each in marks)


def test_an_operator_sees_every_request(team):
    with team.http.stream("GET", "/live") as feed:
        frames = map(json.loads, feed.iter_lines())
        body = {"prompt": "abcde", "max_tokens": 1, "seed": next(frames)["seeds"][0]}
        team.http.post(C, json=body, headers={"Authorization": "Bearer a"})
        for frame in frames:
            assert not frame["marked"]  # those are for matching a page's own requests
            if any(work[2:] == ["prefill", 5] for step in frame["steps"] for work in step["work"]):
                return
    pytest.fail("the feed ended without the request")


def test_one_clients_pages_leave_room_for_anothers(team):
    def status(key):
        page = pages.enter_context(team.socket())
        page.sendall(f"GET /live HTTP/1.1\r\nHost: a\r\nx-api-key: {key}\r\n\r\n".encode())
        return int(page.recv(100).split()[1])

    with ExitStack() as pages:
        assert [status("second") for _ in range(33)] == [200] * 32 + [429]
        assert status("a") == 200
