"""Granite's tool calls, on a tiny model with the same special token and the same gaps in its template."""

import json
from pathlib import Path

import jsonschema
import pytest
import transformers
from checkpoints import GRANITE_1B, edited
from huggingface_hub import hf_hub_download
from servers import HI, H, serving

from chairlift.chat.template import ChatTemplate
from chairlift.chat.tools.dialects import MARKUP, dialect_of
from chairlift.chat.tools.dialects.granite import Granite
from chairlift.chat.tools.grammar import PROSE, reply_grammar
from chairlift.chat.tools.parser import CallParser, ParsedCall
from chairlift.grammar.compiler import Compiler
from chairlift.text.stream import Detokenizer
from chairlift.text.tokenizer import Tokenizer

TOKEN = 257
TEMPLATE = (
    "{% if tools and messages[0].role != 'system' %}Answer with <|tool_call|> and a list.{% endif %}"
    "{% if tools %}{{ tools | map(attribute='function.name') | list }}{% endif %}"
    "{% for m in messages %}{{ '(' + m.role + ')' + m.content }}{% endfor %}(assistant)"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
PING = {"type": "function", "function": {"name": "ping", "strict": True}}
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
HISTORY = [
    *HI,
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "sleet"},
]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    added = json.loads((tiny / "tokenizer.json").read_text())["added_tokens"]
    added.append(added[0] | {"id": TOKEN, "content": "<|tool_call|>", "special": True})
    return edited(tiny, tmp_path_factory.mktemp("granite"), "tokenizer.json", added_tokens=added)


@pytest.fixture(scope="module")
def granite(folder):
    with serving(folder, "--chat-template", TEMPLATE) as server:
        yield server


@pytest.mark.parametrize("opener", [TOKEN, ord("<") - ord("!")], ids=["token", "text"])
@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"tool_choice": "required"}, 16),
        ({"tool_choice": "required", "parallel_tool_calls": False}, 1),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, 1),
        ({"response_format": {"type": "choice", "choice": ["no"]}}, 16),
    ],
)
def test_calls_stream_as_they_are_whole(granite, opener, settings, count):
    comma = ord(",") - ord("!")  # asks for another call
    body = {"messages": HI, "tools": [WEATHER], "seed": 0, "logprobs": True, **settings}
    body |= {"logit_bias": {opener: 100, comma: 100}, "return_token_ids": True}
    (whole,) = granite.post(H, **body)["choices"]
    calls = [call["function"] for call in whole["message"]["tool_calls"]]
    assert [call["name"] for call in calls] == ["weather"] * count
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), CITY)
    assert whole["finish_reason"] == "tool_calls" and whole["message"]["content"] is None
    assert whole["token_ids"][0] == opener and whole["logprobs"]["content"] == []
    deltas = [event["choices"][0]["delta"] for event in granite.events(H, **body)]
    streamed = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert [(call["index"], call["function"]) for call in streamed] == list(enumerate(calls))
    assert not any(delta.get("content") for delta in deltas)


def test_auto_finds_a_call_and_leaves_a_stray_token_as_text(granite):
    def message(tool, **body):
        reply = granite.post(H, messages=HI, tools=[tool], logit_bias={TOKEN: 100}, seed=0, **body)
        return reply["choices"][0]["message"]

    assert message(PING)["tool_calls"][0]["function"] == {"name": "ping", "arguments": "{}"}
    assert message(WEATHER, max_tokens=2)["content"] == "<|tool_call|>" * 2


def test_earlier_calls_and_the_form_of_a_call_reach_the_prompt(granite):
    def prompt(messages, **body):
        tokens = granite.post("/tokenize", messages=messages, **body)["tokens"]
        return granite.post("/detokenize", tokens=tokens)["prompt"]

    turns = f"(user)Hi(assistant)<|tool_call|>[{OSLO}, {OSLO}](tool_response)sleet(assistant)"
    assert prompt(HISTORY) == turns
    assert prompt(HISTORY, tools=[PING]) == f"Answer with <|tool_call|> and a list.['ping']{turns}"
    assert prompt([SYSTEM, *HI]) == "(system)Be brief.(user)Hi(assistant)"
    for role in ("system", "developer"):
        own = prompt([SYSTEM | {"role": role}, *HI], tools=[PING])
        assert own.startswith("['ping'](system)Be brief.") and '<|tool_call|>[{"name"' in own


def assert_strict_calls_hold(tokenizer, eos):
    compiler = Compiler(tokenizer, tokenizer.size, frozenset([eos]), MARKUP)
    start = compiler.compile(reply_grammar(Granite(), tokenizer.added, PROSE, [WEATHER])).start

    def allowed(*parts):
        matcher = start.deep_copy()
        tokens = [token for part in parts for token in tokenizer.encode(part)]
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    assert allowed("It is <b>cold</b> | [today]>.")
    for opening in ("<|tool_call|>", "<tool_call>", "So: <|tool_call|>", "So: <tool_call>"):
        assert allowed(f"{opening}[{OSLO}, {OSLO}]")
        assert not allowed(f"{opening}[{OSLO.replace('Oslo', 'Rome')}]")
    # The parser would take the token's spelling for an opening, so it cannot pass as prose.
    assert not allowed("<|tool_", f"call|>[{{}}]<tool_call>[{OSLO}]")


def test_a_strict_call_is_held_after_either_opening(folder):
    assert_strict_calls_hold(Tokenizer((folder / "tokenizer.json").read_text()), eos=256)


@pytest.mark.slow
def test_the_real_template_and_tokenizer():
    oracle = transformers.AutoTokenizer.from_pretrained(GRANITE_1B)
    template = ChatTemplate({"default": oracle.chat_template}, {})
    assert isinstance(dialect_of(oracle.chat_template), Granite)
    assert template.render(HI, {"tools": [WEATHER]}) == oracle.apply_chat_template(
        HI, tools=[WEATHER], tokenize=False, add_generation_prompt=True
    )
    prompt = template.render([SYSTEM, *HISTORY], {"tools": [WEATHER]})
    assert prompt.count("<|tool_call|>[") == 2 and f"[{OSLO}, {OSLO}]" in prompt
    assert "tool_response<|end_of_role|>sleet" in prompt

    tokenizer = Tokenizer(Path(hf_hub_download(GRANITE_1B, "tokenizer.json")).read_text())
    assert_strict_calls_hold(tokenizer, oracle.eos_token_id)
    pieces = map(Detokenizer(tokenizer, []).push, tokenizer.encode(f"<|tool_call|>[{OSLO}]"))
    parsed = CallParser(Granite(), [WEATHER]).push("".join(pieces), last=True)
    assert parsed == ("", [ParsedCall("weather", '{"city": "Oslo"}')])


@pytest.mark.slow
def test_the_real_model_calls_a_tool():
    asked = {"model": "m", "tools": [WEATHER], "temperature": 0, "max_tokens": 60}
    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with serving(GRANITE_1B, "--weights", "int8") as server:
        for choice in ("auto", "required"):
            reply = server.sdk.chat.completions.create(
                messages=question, tool_choice=choice, **asked
            )
            (call,) = reply.choices[0].message.tool_calls
            assert call.function.name == "weather"
            assert json.loads(call.function.arguments) == {"city": "Oslo"}
