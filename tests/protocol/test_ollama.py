"""Ollama's API with no engine: its prompts beside chat completions', and its replies."""

import json
import math

import pytest
from apis import CHAT
from dialects import Player, checkpoint
from scripts import scripted

from chairlift import RequestError
from chairlift.protocol.durations import keep_alive_seconds

ASKED = {"role": "user", "content": "Weather?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": CITY}} for n in ("rain", "sun")]
CALL = (
    "<tool_call>\n<function=rain>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
)


@pytest.fixture(scope="module")
def qwen(tiny, tmp_path_factory):
    return Player(checkpoint(tiny, tmp_path_factory.mktemp("qwen"), "qwen", "added"))


@pytest.fixture(scope="module")
def plain(tiny):
    return Player(tiny)


def request_for(player, path="/api/chat", **body):
    (request,) = player.api.open(path, {"messages": [ASKED], **body}).requests
    return request


def call(name, **more):
    return {"function": {"name": name, "arguments": {"city": "Oslo"}}, **more}


@pytest.mark.parametrize(
    "results",
    [
        [{"content": "wet"}, {"content": "dry"}],  # Home Assistant
        [{"content": "dry", "tool_name": "sun"}, {"content": "wet", "tool_name": "rain"}],
        [{"content": "dry", "tool_call_id": "b"}, {"content": "wet", "tool_call_id": "a"}],
        [{"content": "wet", "tool_call_id": "lost"}, {"content": "dry", "tool_call_id": "too"}],
    ],
)
def test_a_history_gives_the_prompt_of_chat_completions(qwen, results):
    calls = [call("rain", id="a", type="function"), call("sun", id="b", type="function")]
    said = {"role": "assistant", "content": "", "tool_calls": calls}
    by_id = [
        {"role": "tool", "content": text, "tool_call_id": i}
        for text, i in (("wet", "a"), ("dry", "b"))
    ]
    expected = request_for(
        qwen, CHAT, messages=[ASKED, said | {"reasoning": "Hm."}, *by_id], tools=TOOLS
    )
    if results[0].get("tool_call_id") != "b":
        said["tool_calls"] = [call("rain"), call("sun")]
    history = [
        {"role": "User", "content": "Weather?", "images": [], "tool_calls": None},
        said | {"thinking": "Hm."},
        *({"role": "tool"} | result for result in results),
    ]
    assert request_for(qwen, messages=history, tools=TOOLS).tokens == expected.tokens


def test_generate_is_a_chat_unless_it_is_raw(plain):
    turns = [{"role": "system", "content": "Be brief."}, ASKED]
    request = request_for(plain, "/api/generate", prompt="Weather?", system="Be brief.", context=[])
    assert request.tokens == request_for(plain, CHAT, messages=turns).tokens
    raw = request_for(plain, "/api/generate", prompt="Weather?", raw=True)
    assert plain.tokenizer.decode(raw.tokens) == "Weather?"
    begun = request_for(plain, messages=[ASKED, {"role": "assistant", "content": "It is"}])
    assert plain.tokenizer.decode(begun.tokens).endswith("It is")


def test_think_switches_and_sizes_the_reasoning(qwen, plain):
    for think, fields in [
        (None, {}),
        (True, {}),
        (False, {"reasoning_effort": "none"}),
        ("low", {"reasoning_effort": "low"}),
    ]:
        ours, theirs = request_for(qwen, think=think), request_for(qwen, CHAT, **fields)
        assert (ours.tokens, ours.thinking_budget) == (theirs.tokens, theirs.thinking_budget)
    assert request_for(plain, think=False).tokens == request_for(plain).tokens


def test_options_become_sampling(plain):
    usual = request_for(plain, options={"num_ctx": 2, "num_predict": -1, "mirostat": 0}).params
    assert (usual.temperature, usual.top_k, usual.top_p, usual.max_tokens) == (0.8, 40, 0.9, None)
    options = {"temperature": 0, "top_k": None, "num_predict": 7, "repeat_penalty": 1.2, "seed": -1}
    given = request_for(plain, options=options | {"stop": ["x"], "tfs_z": 1.0}).params
    assert (given.temperature, given.top_k, given.max_tokens, given.seed) == (0, 40, 7, None)
    assert (given.repetition_penalty, given.stop) == (1.2, ("x",))
    off = request_for(plain, options=options | {"repeat_last_n": 0}).params
    assert off.repetition_penalty == 1
    for form, schema in [("", None), ("json", {"type": "object"}), (CITY, CITY)]:
        assert request_for(plain, format=form).params.json_schema == schema


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("chat", {"think": True}, "does not support thinking"),
        ("chat", {"options": {"mirostat": 2}}, "mirostat is not supported"),
        ("chat", {"options": {"temperature": "hot"}}, "temperature"),
        ("chat", {"format": "yaml"}, "format"),
        ("chat", {"keep_alive": "5 minutes"}, "keep_alive"),
        ("chat", {"messages": [{"role": "user", "content": "a " * 9000}]}, "too long"),
        ("chat", {"messages": [{"content": "a"}]}, "must have a role"),
        ("chat", {"messages": [{"role": "assistant", "tool_calls": 3}]}, "tool_calls"),
        ("chat", {"messages": [ASKED | {"images": ["aGk="]}]}, "image"),
        ("generate", {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, "system needs a chat template"),
        ("embed", {"input": "a"}, "cannot embed"),
    ],
)
def test_what_would_change_the_answer_is_refused(plain, path, body, named):
    with pytest.raises(RequestError, match=named):
        request_for(plain, f"/api/{path}", **body)


def test_a_stream_says_what_the_whole_reply_says(qwen):
    tokens = qwen.tokenizer.encode(f"Hm.\n</think>\n\nI will look.\n{CALL}<|im_end|>")
    body = {"messages": [ASKED], "tools": TOOLS}
    whole, streamed = (qwen.api.open("/api/chat", body | {"stream": s}) for s in (False, True))
    whole.absorb(scripted(whole.requests[0], qwen.tokenizer, tokens))
    reply = json.loads("".join(whole.reply_text()))
    outputs = scripted(streamed.requests[0], qwen.tokenizer, tokens)
    text = "".join([streamed.ping(), *streamed.frames(outputs, small=True), *streamed.closing()])
    *parts, last = map(json.loads, text.splitlines())

    message = reply["message"]
    assert (message["thinking"], message["content"]) == ("Hm.\n", "I will look.")
    for field in ("thinking", "content"):
        assert "".join(part["message"].get(field, "") for part in parts) == message[field]
    calls = [c["function"] for part in parts for c in part["message"].get("tool_calls", ())]
    assert calls == [c["function"] for c in message["tool_calls"]]
    assert calls == [{"index": 0, "name": "rain", "arguments": {"city": "Oslo"}}]
    assert not any(part["done"] for part in parts)
    for end in (reply, last):
        assert (end["done"], end["done_reason"], end["eval_count"]) == (True, "stop", len(tokens))


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(None, None), (0, 0), ("0", 0), ("0s", 0), (1800, 1800), (0.5, 0.5), ("90", 90)],
        *[("5m", 300), ("1h30m", 5400), ("1.5h", 5400), ("250ms", 0.25)],
        *[(-1, math.inf), ("-1s", math.inf), ("-1", math.inf), (10**400, math.inf)],
    ],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert keep_alive_seconds(given) == seconds
