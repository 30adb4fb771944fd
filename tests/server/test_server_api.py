"""What OpenAI's clients send and read, against a real server."""

import asyncio
import os

import openai
import pytest
from checkpoints import SMOL, edited, oracle_logprobs, smol_oracle
from helpers import APPLE, chairlift, greedy
from servers import HI, C, H, serving


def text_of(events):
    return "".join(event["choices"][0]["text"] for event in events)


def test_chat_through_the_sdk_equals_the_library(server, smol):
    ask = {"model": "m", "messages": HI, "seed": 3, "n": 2, "max_completion_tokens": 12}
    ask |= {"logprobs": True, "top_logprobs": 2, "frequency_penalty": 0.5, "stop": None}
    whole = server.sdk.chat.completions.create(**ask)
    with server.sdk.chat.completions.stream(**ask) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    params = type(greedy(1))(max_tokens=12, seed=3, n=2, logprobs=2, frequency_penalty=0.5)
    for ours, a, b in zip(
        smol.chat([HI], params)[0].choices, whole.choices, streamed.choices, strict=True
    ):
        assert ours.text == a.message.content == b.message.content and b.message.role == "assistant"
        spoken = ours.logprobs[:-1] if ours.finish_reason == "stop" else ours.logprobs
        assert spoken == [entry.logprob for entry in a.logprobs.content]
        assert a.logprobs.content == b.logprobs.content
        assert {len(entry.top_logprobs) for entry in a.logprobs.content} == {2}


def test_alone_and_among_fifteen_through_the_async_sdk(server):
    async def main():
        async with openai.AsyncOpenAI(**server.sdk_options) as client:

            async def ask(prompt, length, delay=0):
                await asyncio.sleep(delay)
                options = {"temperature": 0, "max_tokens": length, "logprobs": 1}
                return (
                    await client.completions.create(model="m", prompt=prompt, **options)
                ).choices

            alone = await ask("Once upon a time", 200)
            others = [ask(f"Tale {i}" * i, 20, i / 20) for i in range(1, 16)]
            assert (await asyncio.gather(ask("Once upon a time", 200), *others))[0] == alone

    asyncio.run(main())


def test_seeds(server):
    def sample(**seed):
        return server.post(C, prompt="Once upon a time", temperature=1, max_tokens=40, **seed)[
            "choices"
        ]

    assert sample(seed=0) == sample(seed=0) != sample(seed=1)
    assert sample() != sample()


def test_cached_tokens_are_reported(server):
    first, again = (server.post(C, prompt=[77] * 300, temperature=0) for _ in range(2))
    assert first["choices"] == again["choices"] and again["usage"]["prompt_tokens"] == 300
    assert again["usage"]["prompt_tokens_details"] == {"cached_tokens": 288}


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"prompt": "Hello", "logit_bias": {str(APPLE): 100}, "stop": ["ple app"]}, " ap"),
        ({"prompt": "🦊 🦊 🦊 🦊", "max_tokens": 9}, " 🦊 🦊 🦊"),
        ({"prompt": "🦊 🦊 🦊 🦊", "max_tokens": 5}, " 🦊 \ufffd"),
    ],
)
def test_streamed_text_equals_the_whole(server, body, text):
    assert server.post(C, temperature=0, **body)["choices"][0]["text"] == text
    assert text_of(server.events(C, temperature=0, **body)) == text


@pytest.mark.parametrize(("token", "reason"), [("30", "length"), ("2", "stop")])
def test_finish_reasons(server, token, reason):
    reply = server.post(H, messages=HI, max_tokens=3, logit_bias={token: 100})
    assert reply["choices"][0]["finish_reason"] == reason


def test_usage_comes_last_and_only_when_asked(server):
    body = {"messages": HI, "max_tokens": 5, "ignore_eos": True}
    *chunks, last = server.events(H, stream_options={"include_usage": True}, **body)
    assert last["choices"] == [] and all(chunk["choices"] for chunk in chunks)
    assert [last["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [
        31,
        5,
        36,
    ]
    assert all(chunk["choices"] and "usage" not in chunk for chunk in server.events(H, **body))


@pytest.mark.parametrize("stream", [False, True])
def test_too_long_is_refused_before_the_stream(server, stream):
    messages = [{"role": "user", "content": " apple" * 9000}]
    error = server.post(H, 400, messages=messages, stream=stream)["error"]
    assert error["code"] == "context_length_exceeded"
    assert "9030" in error["message"] and "8192" in error["message"]


def test_echo_gives_prompt_logprobs_and_the_context_has_an_edge(smol_folder, tmp_path):
    folder = edited(smol_folder, tmp_path, "generation_config.json", eos_token_id=[2, 30])
    prompts = [[504, 3575, 282, 4649, 314, 7042, 30], [49, 389, 340]]
    with serving(folder, "--weights", "float32", "--max-model-len", 256) as server:
        body = {"prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
        for extra in (
            {"max_tokens": 1},
            {"max_tokens": 1, "logit_bias": {"2": 100}},
            {"max_tokens": 0},
        ):
            for prompt, choice in zip(
                prompts, server.post(C, **body, **extra)["choices"], strict=True
            ):
                got = choice["logprobs"]
                assert {len(column) for column in got.values()} == {
                    len(prompt) + extra["max_tokens"]
                }
                expected = oracle_logprobs(smol_oracle(), prompt)[
                    range(len(prompt) - 1), prompt[1:]
                ]
                assert got["token_logprobs"][0] is None
                assert got["token_logprobs"][1 : len(prompt)] == pytest.approx(
                    expected.tolist(), abs=0.002
                )

        reply = server.post(C, prompt="Hello", logit_bias={"30": 100}, max_tokens=9)
        assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("", "stop")
        assert reply["usage"]["completion_tokens"] == 1
        for wanted in (6, 100):
            reply = server.post(C, prompt=[APPLE] * 250, ignore_eos=True, max_tokens=wanted)
            assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
                6,
                "length",
            )
        endings = dict.fromkeys(["0", "1", "2", "30"], -100)  # the start of a turn ends one too
        apples = [{"role": "user", "content": " apple" * 180}]
        reply = server.post(H, messages=apples, logit_bias=endings, temperature=0)
        assert reply["usage"]["total_tokens"] == 256
        assert "prompt" in server.post(C, 400, prompt=[APPLE] * 300)["error"]["message"]
        assert server.sdk.models.retrieve("m").max_model_len == 256


def test_prompt_logprobs_ignore_sampling_and_stream_alike(server):
    body = {"prompt": "A B C D E F G", "echo": True, "logprobs": 5, "max_tokens": 3}
    narrow = server.post(C, top_k=1, temperature=1, **body)["choices"][0]
    assert narrow == server.post(C, temperature=0, **body)["choices"][0]
    assert narrow["logprobs"]["text_offset"][:3] == [0, 1, 3]
    events = [
        e for e in server.events(C, temperature=0, n=2, **body) if e["choices"][0]["index"] == 1
    ]
    assert text_of(events) == narrow["text"]
    streamed = [value for e in events for value in e["choices"][0]["logprobs"]["token_logprobs"]]
    assert streamed == narrow["logprobs"]["token_logprobs"]


def test_offsets_count_only_the_text_that_is_there(server):
    body = {
        "echo": True,
        "logprobs": 0,
        "max_tokens": 2.0,
        "ignore_eos": True,
        "logit_bias": {"2": 100},
    }
    (choice,) = server.post(C, prompt="A<|im_end|> B", **body)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (
        "A<|im_end|> B",
        [0, 1, 11, 13, 13],
    )


def test_lists_of_prompts_number_their_choices(server):
    reply = server.sdk.completions.create(
        model="m", prompt=["a", "b"], n=2, echo=True, max_tokens=0
    )
    assert [(c.index, c.text) for c in reply.choices] == [(0, "a"), (1, "a"), (2, "b"), (3, "b")]


def test_forms_of_content(server):
    def prompt_tokens(*messages):
        return server.post(H, messages=messages, max_tokens=1)["usage"]["prompt_tokens"]

    assert prompt_tokens({"role": "user", "content": [{"type": "text", "text": "Hi"}]}) == 31
    assert prompt_tokens(*HI, {"role": "assistant", "content": None}, *HI) > 31
    assert prompt_tokens({"role": "developer", "content": "Be brief."}, *HI) == 18


def test_tokenizer_routes(server):
    tokens = server.post("/tokenize", prompt="A B C", add_special_tokens=False)["tokens"]
    assert tokens == [49, 389, 340] and server.post("/detokenize", tokens=tokens) == {
        "prompt": "A B C"
    }
    assert server.post("/tokenize", messages=HI)["count"] == 31
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert server.sdk.models.list().data[0].root == SMOL
    assert H in server.http.get("/openapi.json").json()["paths"]
    assert server.http.get("/docs").status_code == 200


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        (C, {}, 400, "prompt"),
        (C, {"prompt": ""}, 400, "empty"),
        (C, {"prompt": [1, "a"]}, 400, "token id"),
        (C, {"prompt": [49152]}, 400, "49152"),
        (C, {"prompt": HI}, 400, "prompt"),
        (C, {"prompt": "a", "model": "gpt-4"}, 404, "gpt-4"),
        (C, {"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        (C, {"prompt": "a", "logit_bias": {"99999": 1}}, 400, "logit_bias"),
        (C, {"prompt": "a", "logit_bias": {"²": 1}}, 400, "logit_bias"),
        (C, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (C, {"prompt": "a", "best_of": 3}, 400, "best_of"),
        (C, {"prompt": "a", "stream_options": {"include_usage": "no"}}, 400, "include_usage"),
        (H, {"messages": HI, "logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        (H, {"messages": []}, 400, "messages"),
        (H, {"messages": IMAGE}, 400, "image_url"),
        (H, {"messages": HI, "modalities": ["audio"]}, 400, "modalities"),
        (H, {"messages": HI, "top_logprobs": 2}, 400, "logprobs"),
        ("/detokenize", {"tokens": [-1]}, 400, "-1"),
        ("/v1/moderations", {}, 404, "/v1/moderations"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_have_openais_shape(server, path, body, status, named):
    error = server.post(path, status, **body)["error"]
    assert error.keys() == {"message", "type", "param", "code"} and named in error["message"]


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"{",
        b"[1]",
        b"\xff\xfe\xfd",
        b"[" * 10**5,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
    ],
    ids=range(7),
)
def test_broken_bodies(server, raw):
    assert server.http.post(C, content=raw).status_code == 400


def test_a_seed_of_minus_one_is_no_seed(server):
    one, other = (server.post(C, prompt="a", seed=-1, temperature=9)["choices"] for _ in range(2))
    assert one != other


def test_unknown_fields_and_nulls_are_accepted(server):
    assert server.post(C, prompt="a", max_tokens=1, novel=[1], stop=None, best_of=1)["choices"]


def test_key_cors_template_and_logs(tiny, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ 'x' * repeat }}")
    flags = ["--allowed-origins", "http://a.example", "--chat-template", tmp_path / "t.jinja"]
    with serving(tiny, *flags, key="k", env=os.environ | {"CHAIRLIFT_API_KEY": "k"}) as server:
        with pytest.raises(openai.AuthenticationError):
            server.sdk.with_options(api_key="wrong").models.list()
        anonymous = {"Authorization": "", "Origin": "http://a.example"}
        refused = server.http.post("/tokenize", headers=anonymous)
        assert refused.status_code == 401 and "access-control-allow-origin" in refused.headers
        assert server.http.get("/health", headers=anonymous).status_code == 200
        messages = [{"role": "user", "content": "a secret"}]
        reply = server.post(H, messages=messages, max_tokens=1, chat_template_kwargs={"repeat": 7})
        assert reply["usage"]["prompt_tokens"] == 7
        server.post(H, 400, messages=messages)
        assert "secret" not in server.log and "anyone who" not in server.log
        assert "--port" in chairlift("serve", tiny, "--port", server.port, status=1).stderr


def test_cors_is_off_unless_asked_for(server):
    response = server.http.get("/v1/models", headers={"Origin": "http://a.example"})
    assert "access-control-allow-origin" not in response.headers
