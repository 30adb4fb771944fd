"""Every row of docs/limits.md, at its limit and just past it, with memory and time capped."""

import json
import re
import resource
from contextlib import ExitStack

import checkpoints
import pytest
from helpers import ROOT, SAMPLES, chairlift
from servers import HI, C, H, serving

CONTEXT = 8192


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)
    resource.setrlimit(resource.RLIMIT_STACK, (2**20,) * 2)  # threads' stacks count as data


@pytest.fixture(scope="module")
def capped(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = checkpoints.edited(tiny, folder, max_position_embeddings=CONTEXT)
    impatient = "import chairlift.server.http as http; http.BODY_SECONDS = 5"
    with serving(model, "--slots", 8, "--max-queue", 1016, before=impatient, setup=cap) as server:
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
    ("prompts times `n`", lambda n: {"prompt": ["a"] * n}, 1024, 1025, "1,024"),
    ("echoed logprobs", echoed, 1024, 1025, "2,097,152"),
    ("stop strings", lambda n: {"stop": ["x"] * n}, 64, 65, "64"),
    ("stop strings", lambda n: {"stop": "x" * n}, 1024, 1025, "1,024"),
    ("`stop_token_ids`", lambda n: {"stop_token_ids": [1] * n}, 4096, 4097, "4,096"),
    ("`bad_words`", lambda n: {"bad_words": ["x"] * n}, 1024, 1025, "1,024"),
    ("`bad_words`", lambda n: {"bad_words": ["x" * n]}, 128, 129, "128"),
    ("`choice`", lambda n: {"cache_salt": "x" * n}, 1024, 1025, "1,024"),
    ("`choice`", lambda n: {"grammar": 'start: "a"'.ljust(n)}, 65536, 65537, "65,536"),
    ("the parts of a schema", properties, 2000, 2001, "2,000"),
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
    ("a request's body", padded, 2**23, 2**23 + 1, "8 MiB"),
    ("values in a body", lambda n: {"extra": [0] * (n - 3)}, 2**20, 2**20 + 1, "1,048,576"),
    ("values in a body", lambda n: {"extra": [[]] * (n - 2)}, 2**17, 2**17 + 1, "131,072"),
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
    prompts = len(sent["prompt"]) if row == "prompts times `n`" else 1
    assert len(taken.json()["choices"]) == prompts * sent.get("n", 1)
    assert refused.status_code == (413 if row.endswith("body") else 400)
    assert error.keys() == {"message", "type", "param", "code"} and named in error["message"]


def test_text_before_tokenising(capped):
    assert capped.post("/tokenize", prompt="a" * 2**18)["count"] == 2**18
    assert (
        "characters" in capped.post("/tokenize", 400, prompt="a" * (2**18 + 1))["error"]["message"]
    )


def test_ids_to_detokenize(capped):
    assert len(capped.post("/detokenize", tokens=[64] * 2**18)["prompt"]) == 2**18
    assert (
        "262,144" in capped.post("/detokenize", 400, tokens=[64] * (2**18 + 1))["error"]["message"]
    )


def test_a_body_that_never_ends(capped):
    with capped.connect(C, prompt="a", max_tokens=1) as connection:
        assert b" 200 " in connection.recv(100)
    with capped.socket() as connection:
        connection.sendall(capped.request_bytes(C, prompt="a")[:-1])
        assert b" 408 " in connection.recv(100)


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


def trace(folder, text):
    (path := folder / "trace.csv").write_text(text)
    return (
        "simulate",
        "--profile",
        SAMPLES / "profile-1.json",
        "--trace",
        path,
    )


def long_line(folder, model, size):
    return trace(folder, "arrival,input,output,note\n" + "0,1,1,".ljust(size, "x") + "\n")


def title_rows(folder, model, count):
    return trace(folder, "A title\n" * count + "arrival,input,output\n0,1,1\n")


def columns(folder, model, count):
    (path := folder / "in.csv").write_text(",".join(f"c{i}" for i in range(count)) + "\nhi\n")
    flags = ["--prompt", "{c0}", "--max-tokens", 1, "--kv-cache-tokens", 1024]
    return "batch", path, "-o", folder / "out.csv", "--model", model, *flags


def steps(folder, model, count):
    header, step = (SAMPLES / "record-1.jsonl").read_text().splitlines()[:2]
    (path := folder / "record").write_text(header + f"\n{step}" * count)
    return "timeline", path


def equal_cost(folder, model, tokens):
    lengths = [tokens - 999_000] + [1000] * 999
    return "simulate", "--slots", 1000, "--json", "--lengths", ",".join(map(str, lengths))


def option(name):
    def command(folder, model, value):
        return (
            "generate",
            "--model",
            model,
            "--max-tokens",
            2,
            "--kv-cache-tokens",
            64,
            name,
            value,
            "hi",
        )

    return command


def model(settings, family="llama"):
    def command(folder, _, size):
        checkpoints.save(checkpoints.random_model(family, settings(size)), folder)
        return option("--slots")(folder, folder, 1)

    return command


def sharing(count):
    return {
        "hidden_size": count,
        "num_attention_heads": count,
        "num_key_value_heads": 1,
        "head_dim": 8,
    }


NARROW = {"hidden_size": 12, "intermediate_size": 8}
COMMANDS = [
    ("a line of an input file", long_line, 2**24, 2**24 + 1, "16,777,216"),
    ("title rows", title_rows, 19, 20, "columns for arrival"),
    ("columns in a batch table", columns, 16384, 16385, "16,384"),
    ("steps in one timeline", steps, 200_000, 200_001, "200,000"),
    ("tokens in an equal-cost", equal_cost, 10**6, 10**6 + 1, "1,000,000"),
    ("`slots`", option("--slots"), 4096, 4097, "4,096"),
    ("`slots`", option("--threads"), 1024, 1025, "1,024"),
    ("`slots`", option("--prefill-budget"), 65536, 65537, "65,536"),
    ("a model's head", model(lambda size: {"head_dim": size}), 512, 514, "512"),
    ("a model's head", model(sharing), 64, 65, "64"),
    ("a model's layers", model(lambda n: NARROW | {"num_hidden_layers": n}), 1024, 1025, "1024"),
    (
        "a model's layers",
        model(lambda n: NARROW | {"num_local_experts": n}, "granitemoe"),
        1024,
        1025,
        "1024",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", COMMANDS, ids=lambda case: f"{case[0]} {case[2]}")
def test_a_command(tiny, tmp_path_factory, case):
    _, command, limit, past, named = case
    chairlift(*command(tmp_path_factory.mktemp("at"), tiny, limit), preexec_fn=cap)
    arguments = command(tmp_path_factory.mktemp("past"), tiny, past)
    assert named in chairlift(*arguments, status=(1, 2), preexec_fn=cap).stderr


# Rows that are tried beside the code that they limit.
ELSEWHERE = (
    *("a call's arguments", "a tool's name", "a message's content"),  # tests/text
    "a conversation",  # tests/text/test_conversations.py
    *("texts to embed", "models in one server"),  # tests/server/test_several_models.py
    *("labels, examples", "a workbook", "a Parquet file"),  # tests/batch and tests/files
    *("adapters", "a recurrent layer"),  # tests/models and tests/native
    "[`cache_dir`",  # tests/engine/test_disk_caches.py
    "a GGUF file's header",  # tests/models/test_gguf_reader.py
    *("stored responses", "API keys", "bodies that wait"),  # tests/server
)


def test_no_documented_limit_is_left_untried():
    table = (ROOT / "docs/limits.md").read_text().split("## Platforms")[0]
    tried = (
        "a prompt's text",
        "waiting choices",
        "live pages",
        "ids to detokenize",
        *ELSEWHERE,
        *(c[0] for c in REQUESTS + COMMANDS),
    )
    _, *rows = re.findall(r"^\| (.*?) \|", table, re.M)
    assert rows and [row for row in rows if not row.startswith(tried)] == []
