"""vLLM's fields on the routes, and the forms in which clients send a conversation."""

import json
from functools import partial

import pytest
from dialects import FAMILIES, Player, checkpoint
from helpers import APPLE
from servers import HI, C, H, M, R

from chairlift.engine.job import Update
from chairlift.errors import ChairliftError
from chairlift.protocol.errors import ApiError
from chairlift.scheduling.plan import Progress

APPLES = {"prompt": "Hello", "logit_bias": {APPLE: 100}, "max_tokens": 4, "temperature": 0}
PING = {"type": "function", "function": {"name": "ping"}}


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "ple", "include_stop_str_in_output": True}, " apple"),
        ({"stop": "ple", "min_tokens": 2}, " apple apple ap"),
        ({"logit_bias": {APPLE: 100, 30: 60}, "bad_words": ["apple"]}, "...."),
        ({"logit_bias": {1: 100}, "skip_special_tokens": False}, "<|im_start|>" * 4),
        (
            {"prompt": "A B C", "echo": True, "truncate_prompt_tokens": 1, "max_tokens": 1},
            " C apple",
        ),
        ({"structured_outputs": {"grammar": 'start: "no"'}}, "no"),
        ({"top_p": 0, "temperature": 99}, " apple" * 4),
    ],
)
def test_a_field_reaches_the_engine(server, fields, text):
    (choice,) = server.post(C, **APPLES | fields)["choices"]
    assert (choice["text"], choice.get("stop_reason")) == (text, fields.get("stop"))


def test_only_equal_salts_share_the_cache(server):
    asked = (server.post(C, prompt=[78] * 40, max_tokens=1, cache_salt=salt) for salt in "aba")
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in asked] == [0, 0, 32]


@pytest.mark.parametrize("bad", ["Nice \ud83d", "", [-1]])
def test_a_bad_prompt_among_several_is_named(server, bad):
    response = server.http.post(C, content=json.dumps({"prompt": ["Hi", bad]}))
    assert response.status_code == 400 and "prompt 1: " in response.text


def test_llama_cpps_fields_are_not_passed_over(server):
    for name, value in {"n_probs": 3, "lora": [{"id": 0}], "with_pieces": True}.items():
        assert server.post(C, 400, prompt="Hi", **{name: value})["error"]["param"] == name


def test_token_ids_are_returned(server):
    asked = APPLES | {"return_token_ids": True, "n": 2}
    prompt = server.post("/tokenize", prompt="Hello")["tokens"]
    choice = server.post(C, **asked)["choices"][1]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (prompt, [APPLE] * 4)
    prompt = server.post("/tokenize", messages=HI)["tokens"]
    whole, chunks = server.post(H, messages=HI, **asked), server.events(H, messages=HI, **asked)
    assert (whole["prompt_token_ids"], whole["choices"][1]["token_ids"]) == (prompt, [APPLE] * 4)
    assert [c["prompt_token_ids"] for c in chunks if "prompt_token_ids" in c] == [prompt]
    assert [t for c in chunks for t in c["choices"][0].get("token_ids", ())] == [APPLE] * 8


@pytest.mark.parametrize(
    "body",
    [
        {"tools": [PING], "tool_choice": "none"},
        {"tools": [PING], "tool_choice": "required"},
        {"truncate_prompt_tokens": 5},
        {"messages": [*HI, {"role": "assistant", "content": "He"}], "continue_final_message": True},
    ],
)
def test_tokenize_gives_the_chats_own_tokens(server, body):
    body = {"messages": HI} | body
    reply = server.post(H, **body, max_tokens=1, return_token_ids=True)
    assert server.post("/tokenize", **body)["tokens"] == reply["prompt_token_ids"]


def test_a_final_message_stays_open(tiny):
    begun = [*HI, {"role": "assistant", "content": "He"}]
    assert Player(tiny).prompt(begun, continue_final_message=True).endswith("He")
    with pytest.raises(ValueError, match="cannot both"):
        Player(tiny).prompt(begun, continue_final_message=True, add_generation_prompt=True)


def test_a_refusal_is_what_the_assistant_said(tiny):
    def prompt(**said):
        return Player(tiny).prompt([*HI, {"role": "assistant", **said}, *HI])

    part = {"type": "refusal", "refusal": "No."}
    assert prompt(content=[part]) == prompt(content=None, refusal="No.") == prompt(content="No.")
    assert prompt(content="", refusal="No.") == prompt(content="No.")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"messages": [*HI, {"role": "user", "content": "Nice \ud83d"}]}, "messages[1].content"),
        (
            {"tools": [{"type": "function", "function": {"name": "\ud83d"}}]},
            "tools[0].function.name",
        ),
        ({"chat_template_kwargs": {"a": {"\ud83d": 1}}}, "chat_template_kwargs.a: not valid"),
        ({"guided_json": "[" + "[]," * 2**16 + "[]]"}, "131,072 values"),
        ({"logit_bias": {"1": 101}}, "-100 to 100"),
    ],
)
def test_a_refusal_says_where_and_why(server, body, named):
    response = server.http.post(H, content=json.dumps({"messages": HI} | body))
    assert response.status_code == 400 and named in response.json()["error"]["message"]


def test_logprobs_leave_out_the_end_token_and_what_a_stop_cuts(server):
    def tokens(**body):
        (choice,) = server.post(H, messages=HI, logprobs=True, **body)["choices"]
        return [entry["token"] for entry in choice["logprobs"]["content"]]

    assert tokens(guided_choice=["yes"], temperature=0) == ["yes"]
    assert tokens(logit_bias={APPLE: 100}, stop="ple apple", min_tokens=2) == [" apple", " ap"]


def played(player, text, **body):
    """The whole reply and the streamed choices, for a model that writes `text`."""
    whole, streamed = (player.api.open(H, {"messages": HI} | body) for _ in range(2))
    (job,), chunks = whole.jobs, []
    (sequence,) = job.start(player.tokenizer)
    for token in player.tokenizer.encode(text):
        sequence.tokens.append(token)
        sequence.finish_reason = "stop" if token in sequence.stop_ids else None
        delta = job.absorb(Progress(sequence, [], [(token, -1.0, [])]), 0.0)
        chunks += streamed.chunks([Update(job, delta, None)])
        if delta.finish_reason:
            break
    whole.absorb([Update(job, None, job.result(0.0))])
    return whole.reply()["choices"][0], [chunk["choices"][0] for chunk in chunks]


SCRIPTS = {
    "qwen": "think</think>\n\n{}",
    "harmony": "<|channel|>analysis<|message|>final<|end|><|start|>assistant<|channel|>final<|message|>{}",
}


@pytest.mark.parametrize("kind", ["special", "plain"])
@pytest.mark.parametrize("family", SCRIPTS)
def test_logprobs_spell_the_content(tiny, tmp_path, family, kind):
    player = Player(checkpoint(tiny, tmp_path, family, kind))
    for answer, stop, content in [
        ("think", None, "think"),
        ("final 🦊 é", None, "final 🦊 é"),
        ("aaab a", "ab", "aa"),
        ("a ab", "abc", "a ab"),
        ("aaé", "a a", "aaé"),
    ]:
        script = SCRIPTS[family].format(answer) + FAMILIES[family].stops[0]
        whole, chunks = played(player, script, logprobs=True, stop=stop, include_reasoning=False)
        entries = whole["logprobs"]["content"]
        assert whole["message"] == {"role": "assistant", "content": content}
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == content
        assert [e for c in chunks if c["logprobs"] for e in c["logprobs"]["content"]] == entries


@pytest.mark.parametrize("kind", ["special", "plain"])
@pytest.mark.parametrize(
    ("second", "content"),
    [("final<|message|>t", "t\n\nt"), ("commentary to=functions.ping<|message|>{}", "t")],
)
def test_logprobs_follow_an_answer_of_several_messages(tiny, tmp_path, kind, second, content):
    player = Player(checkpoint(tiny, tmp_path, "harmony", kind))
    script = f"<|channel|>commentary<|message|>t<|end|><|start|>assistant<|channel|>{second}"
    whole, chunks = played(player, f"{script}<|return|>", logprobs=True, tools=[PING])
    entries = whole["logprobs"]["content"]
    assert whole["message"]["content"] == "".join(entry["token"] for entry in entries) == content
    assert [e for c in chunks if c["logprobs"] for e in c["logprobs"]["content"]] == entries


def test_a_call_that_could_not_be_sent_back_stays_text(tiny):
    call = '<tool_call>{"name": "ping", "arguments": {"a": "\\ud83d"}}</tool_call>'
    assert Player(tiny).say(call, tools=[PING]).content == call


CALLS = {
    "qwen": "<tool_call>\n<function=ping>\n</function>\n</tool_call>",
    "lfm": "<|tool_call_start|>[ping()]<|tool_call_end|>",
}


@pytest.mark.parametrize("kind", ["special", "plain"])
@pytest.mark.parametrize("family", CALLS)
def test_logprobs_leave_out_calls(tiny, tmp_path, family, kind):
    player, call = Player(checkpoint(tiny, tmp_path, family, kind)), CALLS[family]
    broken = call.replace("ping", "pong")
    for answer, content in [
        (call, ""),
        (f"ping 🦊\n{call}\n", "ping 🦊"),
        (f"a {call} ping {call}{broken}", f"a  ping {broken}"),
        ("no call ", "no call "),
    ]:
        script = SCRIPTS.get(family, "{}").format(answer) + FAMILIES[family].stops[0]
        whole, chunks = played(player, script, logprobs=True, tools=[PING])
        entries = whole["logprobs"]["content"]
        assert (whole["message"]["content"] or "") == content
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == content
        assert [e for c in chunks if c["logprobs"] for e in c["logprobs"]["content"]] == entries


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OSError(24, "Too many open files", "/a/private/path"), 503),
        (MemoryError(), 503),
        (RuntimeError("can't start new thread"), 503),
        (RecursionError(), 400),
        (TypeError("a library's objection"), 400),
    ],
    ids=repr,
)
def test_the_machines_troubles_are_not_blamed_on_the_request(tiny, monkeypatch, error, status):
    def fail(*arguments):
        raise error

    api, body = Player(tiny).api, {"messages": HI, "input": "Hi", "max_tokens": 1, "tokens": [1]}
    monkeypatch.setattr(api, "resolve", fail)
    routes = [partial(api.open, url, key="k") for url in (H, R, M)]
    routes += [api.tokenize, api.detokenize, api.count_tokens]
    for route in [*routes, partial(api.count_input_tokens, key="k")]:
        with pytest.raises(ChairliftError) as raised:
            route(body)
        assert ApiError.of(raised.value).status == status and "private" not in str(raised.value)
