"""vLLM's fields on the routes, and the forms in which clients send a conversation."""

import json
from functools import partial
from random import Random

import pytest
from apis import EMBEDDINGS, RERANK, Api
from dialects import FAMILIES, Player, checkpoint
from helpers import APPLE
from scripts import inputs_for, scripted
from servers import HI, C, H, M, R

from chairlift.engine.active import ActiveRequest, sequences_for
from chairlift.errors import ChairliftError
from chairlift.models.model import load_model
from chairlift.protocol.errors import ApiError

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
    whole, streamed = (
        player.api.open(H, {"messages": HI, "stream": s} | body) for s in (False, True)
    )
    tokenizer, tokens = player.tokenizer, player.tokenizer.encode(text)
    chunks = streamed.chunks(scripted(streamed.requests[0], tokenizer, tokens, -1.0))
    whole.absorb(scripted(whole.requests[0], tokenizer, tokens, -1.0))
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


def test_logprobs_leave_out_a_repeat_in_a_set(tiny):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    player = Player(tiny)
    whole, chunks = played(player, '["é", "é", "b"]', logprobs=True, guided_json=schema)
    entries = whole["logprobs"]["content"]
    assert whole["message"]["content"] == '["é", "b"]'
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == '["é", "b"]'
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
        (TypeError("a private bug"), 503),
    ],
    ids=repr,
)
def test_the_machines_troubles_are_not_blamed_on_the_request(tiny, monkeypatch, error, status):
    def fail(*arguments):
        raise error

    api, body = Player(tiny).api, {"messages": HI, "input": "Hi", "max_tokens": 1, "tokens": [1]}
    monkeypatch.setattr(api.models, "resolve", fail)
    paths = H, R, M, "/tokenize", "/detokenize", f"{M}/count_tokens", f"{R}/input_tokens"
    for route in (partial(api.open, path) for path in paths):
        with pytest.raises(ChairliftError) as raised:
            route(body)
        assert ApiError.of(raised.value).status == status and "private" not in str(raised.value)


# Tokens as a byte-level vocabulary has them: some end inside a character, or start inside one.
PIECES = [
    b" \xf0\x9f",
    b"\x98",
    b"\x80",
    b"\x80!",
    b"\xa9\xc3",
    b"\xc3",
    b"\xef",
    b"\xed\xa0",
    b"ab",
]


@pytest.mark.parametrize("family", ["qwen", "harmony"])
def test_logprobs_spell_any_answer_wherever_it_is_cut(tiny, tmp_path, monkeypatch, family):
    player, random = Player(checkpoint(tiny, tmp_path, family, "added")), Random(0)
    encode, piece = player.tokenizer.encode, player.tokenizer.piece
    pieces = dict(zip(encode("123456789"), PIECES, strict=True))
    monkeypatch.setattr(player.tokenizer, "piece", lambda token: pieces.get(token) or piece(token))
    words = [*"123456789" * 2, "123", "65", "\n", " ", "é", *FAMILIES[family].markers]
    for _ in range(150):
        form = random.choice([SCRIPTS[family], SCRIPTS[family], "{}"])  # or it never stops thinking
        script = form.format("".join(random.choices(words, k=random.randint(1, 9))))
        script += random.choice(["", FAMILIES[family].stops[0]])
        body = random.choice([{}, {"stop": "b"}, {"stop": "é"}, {"stop_token_ids": encode("3")}])
        body |= random.choice([{}, {"tools": [PING]}, {"include_stop_str_in_output": True}])
        whole, chunks = played(player, script, logprobs=True, **body)
        entries, content = whole["logprobs"]["content"], whole["message"]["content"] or ""
        assert b"".join(bytes(entry["bytes"]) for entry in entries) == content.encode(), script
        assert [e for c in chunks if c["logprobs"] for e in c["logprobs"]["content"]] == entries

    def spelled(answer):
        entries = played(player, SCRIPTS[family].format(answer), logprobs=True)[0]["logprobs"]
        return [bytes(entry["bytes"]) for entry in entries["content"]]

    assert spelled("124") == [b" \xf0\x9f", b"\x98", b"\x80!"]
    assert spelled("912") == [b"ab", " \ufffd".encode(), b""]


def test_logprobs_of_an_answer_that_ends_inside_a_character(server):
    half = server.post("/tokenize", prompt=" 😀")["tokens"][0]
    body = {"messages": HI, "max_tokens": 2, "logprobs": True, "logit_bias": {half: 100}}
    (whole,), chunks = server.post(H, **body)["choices"], server.events(H, **body)
    entries = whole["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == [" \ufffd"] * 2
    scored = (chunk["choices"][0]["logprobs"] for chunk in chunks)
    assert [entry for logprobs in scored if logprobs for entry in logprobs["content"]] == entries


def test_vllms_defaults_change_nothing_and_what_is_not_done_is_refused(server):
    defaults = {
        **dict.fromkeys(("stop", "stop_token_ids", "bad_words"), ()),
        **dict.fromkeys(("top_logprobs", "min_tokens", "priority"), 0),
        **dict.fromkeys(("use_beam_search", "echo", "return_weight_versions"), False),
        **dict.fromkeys(("return_token_offsets", "watermarking", "ignore_eos"), False),
        "length_penalty": 1.0,
        "spaces_between_special_tokens": True,
        "thinking_token_budget": -1,
        "tool_choice": "none",
        "truncation_side": "left",
    }
    unknown = {"logprob_token_ids": [1], "watermarking": True, "return_weight_versions": True}
    unknown["repetition_detection"] = {"max_pattern_size": 4, "min_count": 3}
    body = APPLES | {"messages": HI}
    for path in (C, H):
        assert (
            server.post(path, **body, **defaults)["choices"] == server.post(path, **body)["choices"]
        )
        for name, value in unknown.items():
            assert server.post(path, 400, **body, **{name: value})["error"]["param"] == name
    text = server.post("/detokenize", **server.post("/tokenize", messages=HI))["prompt"]
    assert server.post(H, **body, return_prompt_text=True)["prompt_text"] == text


@pytest.mark.parametrize("path", [C, H])
def test_usage_in_every_chunk(server, path):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = server.events(path, messages=HI, stream_options=options, **APPLES)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] == (path == C) and counts[-1] == 4
    assert chunks[-1]["usage"]["total_tokens"] == last["usage"]["total_tokens"]


def test_vllms_fields_for_vectors(encoder):
    def api(name):
        return Api({inputs_for(load_model(encoder(name)[0]), 300): ()})

    def pair(query="a bad idea a cab", document="if a big badge", **body):
        return reranker.open(RERANK, {"query": query, "documents": [document], **body}).requests[0]

    reranker, embedder = api("bert-pairs"), api("bert-no-prompt")
    short = len(reranker.models.resolve(None).inputs.encode("a bad", add_special_tokens=False))
    assert pair(max_tokens_per_query=short).tokens == pair("a bad").tokens != pair().tokens
    assert pair(max_tokens_per_query=0, max_tokens_per_doc=0).tokens == pair().tokens
    told = pair(instruction="cab", chat_template_kwargs={"instruction": "face "})
    assert told.tokens == pair(instruction="face ").tokens != pair().tokens
    for name, value in {"padding": "max_length", "chat_template_kwargs": {"a": "b"}}.items():
        with pytest.raises(ValueError, match=name):
            pair(**{name: value})

    fields = {"priority": -3, "cache_salt": "s"}
    for job in (
        pair(**fields),
        *embedder.open(EMBEDDINGS, {"input": ["a", "b"], **fields}).requests,
    ):
        (sequence,) = sequences_for(ActiveRequest(job, print, 0.0), None, None)
        assert sequence.params.priority == -3 and sequence.hashes.namespace.startswith(b"salt")
