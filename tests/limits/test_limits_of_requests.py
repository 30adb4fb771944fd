"""Requests at each limit and just past it, to a server whose memory and time are capped."""

import json
from contextlib import ExitStack

import checkpoints
import pytest
from caps import cap
from servers import HI, C, H, R, serving

CONTEXT = 8192


@pytest.fixture(scope="module")
def capped(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = checkpoints.edited(tiny, folder, max_position_embeddings=CONTEXT)
    with serving(model, "--slots", 8, "--max-queue", 1016, setup=cap) as server:
        yield server
        assert "Traceback" not in server.log


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def tools(count):
    listed = [{"type": "function", "function": {"name": f"f{i}"}} for i in range(count)]
    return {"messages": HI, "tools": listed, "tool_choice": "none"}


def echoed(tokens):
    return {"prompt": [1] * tokens, "n": 128, "logprobs": 15, "echo": True}


def properties(count):
    return {"guided_json": {"properties": {f"p{i}": {"type": "null"} for i in range(count)}}}


def matching(pattern):
    return {"guided_json": {"type": "string", "pattern": pattern}}


def unfolding(count):
    """Every part has to be met with every choice before it."""
    parts = [{"anyOf": [{"required": [f"{c}{i}"]} for c in "ab"]} for i in range(count)]
    return {"guided_json": {"type": "object", "allOf": parts}}


def referring(length):
    return {"guided_json": {"$ref": "#/" + "x" * (length - 2), "x" * (length - 2): {"const": 0}}}


def array(**keywords):
    return {"guided_json": {"type": "array", **keywords}}


def said(content, count=1):
    return {"messages": [{"role": "user", "content": content}] * count, "truncate_prompt_tokens": 9}


def padded(size):
    return {"extra": "x" * (size - len(encode({"extra": ""})))}


def encode(fields):
    return json.dumps(
        ({} if "messages" in fields else {"prompt": "a"}) | {"max_tokens": 1} | fields
    )


# The row, the fields for a size, the limit, a size past it, and a word of the refusal.
REQUESTS = [
    ("prompt plus output", lambda n: {"prompt": [1] * n}, CONTEXT - 1, CONTEXT, "too long"),
    ("`n`", lambda n: {"n": n}, 128, 129, "128"),
    ("answers per request", lambda n: {"prompt": ["a"] * n}, 1024, 1025, "1,024"),
    ("echoed logprobs", echoed, 1024, 1025, "2,097,152"),
    ("stop strings", lambda n: {"stop": ["x"] * n}, 64, 65, "64"),
    ("stop strings", lambda n: {"stop": "x" * n}, 1024, 1025, "1,024"),
    ("`stop_token_ids`", lambda n: {"stop_token_ids": [1] * n}, 4096, 4097, "4,096"),
    ("a conversation", lambda n: said("", n), 8192, 8193, "8,192"),
    ("a conversation", lambda n: said("x" * n), 2**17, 2**19 + 1, "characters"),
    ("a message's", lambda kind: said([{"type": kind, "text": "a"}]), "text", "image_url", "image"),
    ("`bad_words`", lambda n: {"bad_words": ["x"] * n}, 1024, 1025, "1,024"),
    ("`bad_words`", lambda n: {"bad_words": ["x" * n]}, 128, 129, "128"),
    ("`cache_salt`", lambda n: {"cache_salt": "x" * n}, 1024, 1025, "1,024"),
    ("`grammar`", lambda n: {"grammar": 'start: "a"'.ljust(n)}, 65536, 65537, "65,536"),
    ("`grammar`", lambda n: {"grammar": 'root ::= "a"'.rjust(n)}, 65536, 65537, "65,536"),
    ("the parts of a schema", properties, 2000, 2001, "2,000"),
    ("the parts of a schema", lambda n: array(prefixItems=[{"const": 0}] * n), 2000, 2001, "2,000"),
    ("the parts of a schema", lambda n: array(minItems=n), 65536, 65537, "65,536"),
    ("a `$ref`", referring, 4096, 4097, "4,096"),
    ("the parts of a schema", unfolding, 2, 20, "100,000"),
    ("a `pattern`", lambda n: matching(f"^[{'x' * (n - 4)}]$"), 4096, 4097, "4,096"),
    ("a `pattern`", lambda n: matching("(" * n + "x" + ")" * n), 32, 33, "32"),
    ("alternatives in logprobs", lambda n: {"logprobs": n}, 20, 21, "20"),
    ("`temperature`", lambda n: {"temperature": n}, 100, 100.01, "100"),
    ("`temperature`", lambda n: {"temperature": n}, 0, -0.01, "temperature"),
    ("`logit_bias`", lambda n: {"logit_bias": {1: n}}, 100, 100.01, "100"),
    ("`logit_bias`", lambda n: {"logit_bias": {1: n}}, -100, -100.01, "-100"),
    ("presence and frequency", lambda n: {"presence_penalty": n}, 2, 2.01, "presence"),
    ("presence and frequency", lambda n: {"frequency_penalty": n}, -2, -2.01, "frequency"),
    ("`repetition_penalty`", lambda n: {"repetition_penalty": n}, 0.01, 0.009, "0.01"),
    ("`repetition_penalty`", lambda n: {"repetition_penalty": n}, 100, 100.01, "100"),
    ("tools", tools, 128, 129, "128"),
    (
        "a schema",
        lambda n: {"structured_outputs": {"regex": f"[{'x' * n}]"}},
        2**18 - 300,
        2**18,
        "262,144",
    ),
    ("a request's body", padded, 96 * 2**20, 96 * 2**20 + 1, "96 MiB"),
    (
        "items in a field",
        lambda n: {"stream_options": dict.fromkeys(range(n))},
        2**14,
        2**14 + 1,
        "16,384",
    ),
    (
        "items in a field",
        lambda n: {"stream_options": {"a": [0] * (n - 2)}},
        2**17,
        2**17 + 1,
        "131,072",
    ),
    ("nesting in JSON", lambda n: {"extra": nested(n - 1)}, 64, 65, "64 levels"),
]


@pytest.mark.parametrize("case", REQUESTS, ids=lambda case: f"{case[0]} {case[2]}")
def test_a_request(capped, case):
    row, fields, limit, past, named = case
    path = H if "messages" in fields(limit) else C
    taken, refused = (capped.http.post(path, content=encode(fields(n))) for n in (limit, past))
    assert taken.status_code == 200, taken.text
    sent, error = json.loads(taken.request.content), refused.json()["error"]
    prompts = len(sent["prompt"]) if row == "answers per request" else 1
    assert len(taken.json()["choices"]) == prompts * sent.get("n", 1)
    assert refused.status_code == (413 if row.endswith("body") else 400)
    assert error.keys() == {"message", "type", "param", "code"} and named in error["message"]


@pytest.mark.slow
def test_the_time_to_prepare_a_request(tiny, tmp_path):
    loops = "{% for _ in range(turns) %}" * 3 + "{% endfor %}" * 3  # no machine ends 10^15 turns
    (template := tmp_path / "template.jinja").write_text("{% set turns = turns or 0 %}a" + loops)
    with serving(tiny, "--chat-template", template, setup=cap) as server:
        server.post(H, messages=HI, max_tokens=1, chat_template_kwargs={"turns": 9})
        refused = server.post(H, 400, messages=HI, chat_template_kwargs={"turns": 99_999})
    assert "10 seconds" in refused["error"]["message"]


def test_text_before_tokenising(capped):
    assert capped.post("/tokenize", prompt="a" * 2**18)["count"] == 2**18
    assert (
        "characters" in capped.post("/tokenize", 400, prompt="a" * (2**18 + 1))["error"]["message"]
    )


def test_tokens_that_are_only_counted(capped):
    two_bytes = "\N{LATIN SMALL LETTER E WITH ACUTE}"
    assert capped.post("/tokenize", prompt=two_bytes * 2**17)["count"] == 2**18
    refused = capped.post("/tokenize", 400, prompt=two_bytes * 2**18)["error"]
    assert refused["code"] == "context_length_exceeded"


def test_a_body_that_never_ends(tiny):
    impatient = "import chairlift.server.http as http; http.BODY_SECONDS = 0.5"
    with serving(tiny, before=impatient) as server:
        with server.connect(C, prompt="a", max_tokens=1) as connection:
            assert b" 200 " in connection.recv(100)
        with server.socket() as connection:
            connection.sendall(server.request_bytes(C, prompt="a")[:-1])
            assert b" 408 " in connection.recv(100)
        assert "Traceback" not in server.log


def test_the_queue(capped):
    endless = {"max_tokens": 8000, "ignore_eos": True, "stream": True}
    with capped.connect(C, prompt=["a"] * 1024, **endless) as full:
        assert b" 200 " in full.recv(100)
        capped.post(C, 429, prompt="a")


def test_live_pages(capped):
    with ExitStack() as stack:
        pages = [stack.enter_context(capped.socket()) for _ in range(100)]
        for page in pages:
            page.sendall(b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        statuses = [page.recv(100).split()[1] for page in pages]
        assert (statuses.count(b"200"), statuses.count(b"429")) == (32, 68)
        assert "32 live pages" in capped.http.get("/live").text


@pytest.mark.slow
def test_stored_responses(capped):
    def store(text="a"):
        cut = {"max_output_tokens": 1, "truncate_prompt_tokens": 1}
        return capped.post(R, input=text, **cut)["id"]

    first, second, *_ = (store() for _ in range(1025))
    following = {"input": "a", "max_output_tokens": 1, "store": False}
    capped.post(R, previous_response_id=second, **following)
    refused = capped.post(R, 400, previous_response_id=first, **following)
    assert refused["error"]["code"] == "previous_response_not_found"
