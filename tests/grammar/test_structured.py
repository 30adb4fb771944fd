"""Constraints, tool calls and reasoning."""

import json
import random
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from apis import Api
from checkpoints import SMOL, TEMPLATE, edited
from helpers import answer, greedy
from hypothesis import given
from hypothesis import strategies as st
from servers import HI, H, serving

from chairlift import LLM, RequestError, SamplingParams
from chairlift.chat.template import ChatTemplate
from chairlift.chat.tools.dialects import dialect_of
from chairlift.chat.tools.dialects.granite import Granite
from chairlift.chat.tools.dialects.hermes import HERMES, Hermes
from chairlift.chat.tools.dialects.llama3 import Llama3
from chairlift.chat.tools.parser import CallParser, ParsedCall
from chairlift.grammar.guide import GrammarGuide
from chairlift.text.reasoning import ReasoningSplitter, Thinking
from chairlift.text.tokenizer import Tokenizer


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


OK = closed(ok={"type": "boolean"})
WORD = {"type": "string", "maxLength": 8}
PING = {"type": "function", "function": {"name": "ping"}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": closed(city=WORD)}}


def random_schema(rng, depth=2):
    leaves = [
        WORD,
        {"type": "boolean"},
        {"type": "integer", "minimum": -5, "maximum": 900},
        {"enum": ["red", "grün", None]},
        {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    ]
    kind = rng.choice(["object", "object", "array", "anyOf"]) if depth else "leaf"
    inner = [random_schema(rng, rng.randrange(depth)) for _ in range(2 * bool(depth))]
    if kind == "object":
        return closed(first_field=inner[0], another=inner[1])
    if kind == "array":
        return {"type": "array", "items": inner[0], "maxItems": 2}
    return {"anyOf": inner} if inner else rng.choice(leaves)


def assert_valid_and_solo(model, count, **options):
    rng = random.Random(0)
    schemas = [random_schema(rng) for _ in range(count)]
    prompts = [f"Record {i} as JSON:" + " x" * rng.randrange(9) for i in range(count)]
    params = [SamplingParams(json_schema=s, seed=i, logprobs=0) for i, s in enumerate(schemas)]
    with LLM(model, slots=1, speculate="off", **options) as llm:
        solo = llm.generate(prompts, params)
    with LLM(model, kv_cache_tokens=384, **options) as llm:
        cost = llm.loaded.runner.scheduler.cost
        cost.costs, cost.observe = cost.costs._replace(weights=1.0), lambda *_: None
        *crowd, _ = llm.generate([*prompts, "free"], [*params, greedy(50)])
        assert llm.stats.accepted_tokens > count
    assert list(map(answer, crowd)) == list(map(answer, solo))
    for result, schema in zip(crowd, schemas, strict=True):
        jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize("count", [60, pytest.param(200, marks=pytest.mark.slow)])
def test_sampled_answers_validate_and_equal_their_solo_runs(tiny, count):
    assert_valid_and_solo(tiny, count)


@pytest.mark.slow
def test_the_same_on_a_real_model():
    assert_valid_and_solo(SMOL, 64, weights="int8")


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_regex_and_choice(tiny, backend):
    pattern, options = r"[0-9]{2}/[a-f]+ \"é\"", ["yes", 'n"o', "🦊", "a\nb"]
    with LLM(tiny, backend=backend) as llm:
        each = [
            SamplingParams(regex=pattern, n=8, seed=0),
            SamplingParams(choice=options, n=64, seed=0),
        ]
        matched, chosen = llm.generate(["a", "b"], each)
    assert all(re.fullmatch(pattern, choice.text) for choice in matched.choices)
    assert len(texts := {choice.text for choice in chosen.choices}) > 1 and texts <= set(options)


@pytest.mark.parametrize(
    ("constraint", "named"),
    [
        ({"json_schema": {"type": "list"}}, "type cannot be 'list'"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"enum": ["x" * 2**18]}}, "limit"),
        ({"regex": "(a"}, "not supported"),
        ({"regex": "a", "choice": ["a"]}, "together"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choice": ["<|im_end|>"]}, "special token"),
        ({"json_schema": {"const": {"title": "<|im_end|>"}}}, "special token"),
        ({"json_schema": closed(title={"const": "<|im_end|>"})}, "special token"),
        ({"regex": "a\\"}, "backslash"),
        ({"choice": []}, "choice"),
    ],
)
def test_an_unsupported_constraint_is_refused_with_the_reason(smol, constraint, named):
    with pytest.raises(RequestError, match=named):
        smol.generate("a", SamplingParams(**constraint))


def test_notes_may_spell_a_special_token_and_a_property_may_have_a_notes_name(smol):
    note = 'true if "<filename>" exists'
    null = {"type": "null", "description": note, "examples": [note]}
    schema = closed(title={"anyOf": [null]}, enum=null, default={"$ref": "#/components/title"})
    schema |= {"title": note, "components": {"title": null}}
    (result,) = smol.generate("a", SamplingParams(json_schema=schema))
    assert result.text == '{"title": null, "enum": null, "default": null}'


class SpecialTags(Hermes):
    openings, closing, between, after = ("<reponame>",), "<filename>", None, "\n<filename>"


@pytest.mark.parametrize("dialect", [HERMES, Llama3(), SpecialTags()])
def test_a_strict_tool_holds_calls_to_its_schema_and_leaves_text_free(smol, monkeypatch, dialect):
    monkeypatch.setattr(ChatTemplate, "dialect", lambda *_: dialect)
    inputs = smol.inputs
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}

    def allowed(text):
        (job,) = Api({inputs: ()}).open(H, {"messages": HI, "tools": [strict]}).requests
        tokens = inputs.model.tokenizer.encode(text + "<|im_end|>")
        masks = smol.loaded.runner.guides.guides(job)[0].masks(job.tokens, tokens[:-1])
        return all(
            mask and mask[t // 8] >> t % 8 & 1 for mask, t in zip(masks, tokens, strict=True)
        )

    def call(arguments):
        body = json.dumps({"name": "weather", dialect.arguments_key: arguments})
        return f"Let me see.\n{dialect.written([body])}" if dialect.openings else body

    assert allowed("It is <b>cold</b> {today}.") and allowed(call({"city": "Oslo"}))
    assert not allowed(call({"town": "Oslo"}))


@pytest.mark.parametrize(
    ("tools", "named"),
    [
        ([PING, {"type": "function", "function": {}}], r"^tools\[1\].function.name: "),
        ([{"type": "function", "function": {"name": ""}}], r"^tools\[0\].function.name: "),
        ([{"type": "function", "function": {"name": "f", "parameters": []}}], "parameters: "),
        ([PING | {"type": "custom"}], r"^tools\[0\].type: .*'function'"),
        ([PING] * 129, "^tools: .*at most 128"),
        (iter([PING]), "^tools: "),
    ],
)
def test_a_bad_tool_is_named(smol, tools, named):
    with pytest.raises(RequestError, match=named) as caught:
        smol.loaded.model.template.render(HI, {"tools": tools})
    assert caught.value.param == "tools"


def test_whitespace_cannot_go_on_forever(server):
    def ask(schema, status=200):
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        return server.post(
            H, status, messages=HI, response_format=wanted, logit_bias={"198": 100}, max_tokens=200
        )

    (choice,) = ask(OK)["choices"]
    assert choice["message"]["content"] in ('{"ok": true}', '{"ok": false}')
    assert choice["finish_reason"] == "stop"
    ask({"not": {}}, 400)


class Lift(pydantic.BaseModel):
    kind: Literal["chair", "gondola"]
    seats: int = pydantic.Field(ge=1, le=8)


class Resort(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    main_lift: Lift
    spare: Lift | None


def test_pydantic_models(server, smol):
    reply = server.sdk.chat.completions.parse(
        model="m", messages=HI, response_format=Resort, seed=0
    )
    assert isinstance(reply.choices[0].message.parsed.main_lift, Lift)
    assert Resort.model_validate_json(smol.chat([HI], greedy(200, json_schema=Resort))[0].text)


def test_a_required_call_streams_as_it_is_whole(server):
    ask = {
        "model": "m",
        "messages": HI,
        "tools": [PING],
        "tool_choice": "required",
        "temperature": 0,
    }
    ask["logit_bias"] = {"198": 100}  # a newline, which asks for another call
    whole = server.sdk.chat.completions.create(**ask).choices[0]
    with server.sdk.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls]
        assert calls == [("ping", "{}")] * 16
        assert choice.finish_reason == "tool_calls" and not choice.message.content
    single = server.sdk.chat.completions.create(**ask, parallel_tool_calls=False).choices[0]
    assert len(single.message.tool_calls) == 1


def test_a_two_turn_loop_with_a_template_that_ignores_tools(server):
    named = {"type": "function", "function": {"name": "weather"}}
    ask = {"model": "m", "tools": [PING, WEATHER], "temperature": 0}
    first = (
        server.sdk.chat.completions.create(messages=HI, tool_choice=named, **ask).choices[0].message
    )
    (call,) = first.tool_calls
    assert json.loads(call.function.arguments).keys() == {"city"}
    history = [
        *HI,
        first.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "sleet"},
    ]
    assert server.sdk.chat.completions.create(messages=history, max_tokens=9, **ask).choices
    tokens = server.post("/tokenize", messages=history, tools=ask["tools"])["tokens"]
    prompt = server.post("/detokenize", tokens=tokens)["prompt"]
    assert all(part in prompt for part in ('"ping"', call.function.arguments, "sleet"))
    server.post(H, 400, messages=HI, tools=[PING], tool_choice=named)


NATIVE = {
    "{{ tools }}{{ messages[0].tool_calls }}<tool_call>": HERMES,
    '{{ tools }}{{ messages[0].tool_calls }} ipython "parameters"': Llama3(),
}


@pytest.mark.parametrize("template", NATIVE)
def test_the_dialect_comes_from_the_template(tiny, tmp_path, template):
    assert type(dialect_of(template)) is type(NATIVE[template])
    added = json.loads((tiny / "tokenizer.json").read_text())["added_tokens"]
    tags = enumerate(["<tool_call>", "</tool_call>"], 257)
    added += [added[0] | {"id": i, "content": tag, "special": False} for i, tag in tags]
    with serving(
        edited(tiny, tmp_path, "tokenizer.json", added_tokens=added), "--chat-template", template
    ) as server:
        reply = server.post(
            H, messages=HI, tools=[PING], tool_choice="required", parallel_tool_calls=False
        )
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"] == {
        "name": "ping",
        "arguments": "{}",
    }


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


CALLS = [ParsedCall("ping", "{}"), ParsedCall("weather", '{"city": "Zürich </tool_call>"}')]
FIRST, SECOND = '{"name": "ping"}', f'{{"name": "weather", "arguments": {CALLS[1].arguments}}}'
BOTH = f"[{FIRST}, {SECOND}]"


@pytest.mark.parametrize(
    ("dialect", "text", "content", "calls"),
    [
        (HERMES, f"Let me see.\n{tagged(FIRST)}\n{tagged(SECOND)}\n", "Let me see.", CALLS),
        (HERMES, f"<tool_call>{FIRST}", "", CALLS[:1]),
        (HERMES, "a <tool b \n", None, []),
        (HERMES, tagged("{broken"), None, []),
        (HERMES, tagged('{"name": "unknown"}'), None, []),
        (
            Llama3(),
            f' {FIRST[:-1]}, "parameters": {{}}}}; {SECOND.replace("arguments", "parameters")}',
            "",
            CALLS,
        ),
        (HERMES, tagged("{}") + tagged(FIRST), tagged("{}"), CALLS[:1]),
        (HERMES, tagged('{"name": "ping", "arguments": {"x": 1e999}}'), None, []),
        (Llama3(), '{"name": "ping", "age": 3}', None, []),
        (Llama3(), '{"just": "JSON"}', None, []),
        (Llama3(), f" Try {FIRST} ", None, []),
        (Granite(), f"<|tool_call|>{BOTH}", "", CALLS),
        (Granite(), f"Let me see. <tool_call>\n{BOTH}\n", "Let me see.", CALLS),
        (Granite(), f"<tool_call>[{FIRST}]So [1].<|tool_call|>[{SECOND}]", "So [1].", CALLS),
        (Granite(), f"A <tool_call> tag: <|tool_call|>{BOTH}", "A <tool_call> tag:", CALLS),
        (
            Granite(),
            '<tool_call>[{"arguments": {"city": ["]"]}, "name": "weather"}]',
            "",
            [ParsedCall("weather", '{"city": ["]"]}')],
        ),
        (Granite(), f"<tool_call>{BOTH[:-1]}", None, []),
        (Granite(), f'<|tool_call|>[{FIRST}, {{"name": "unknown"}}]', None, []),
        (Granite(), "<|tool_call|>[] <|tool_call|>[1] <|tool_call|> ", None, []),
        (Granite(), BOTH, None, []),
    ],
)
def test_calls_parse_alike_however_they_are_cut(dialect, text, content, calls):
    for pieces in [list(text), *([text[:i], text[i:]] for i in range(len(text) + 1))]:
        parser = CallParser(dialect, [PING, WEATHER])
        parts = [*(parser.push(piece, False) for piece in pieces), parser.push("", True)]
        assert "".join(shown for shown, _ in parts) == (text if content is None else content)
        assert [call for _, found in parts for call in found] == calls


@given(
    st.sampled_from(Thinking),
    st.lists(st.sampled_from(["<think>", "</think>", "<", "/think>", "think>", "\n", " ", "a"])),
)
def test_reasoning_splits_alike_however_it_is_cut(thinking, pieces):
    def split(pieces):
        splitter = ReasoningSplitter(thinking)
        return [
            "".join(side)
            for side in zip(*map(splitter.push, pieces), splitter.flush(), strict=True)
        ]

    assert split(pieces) == split(["".join(pieces)]) == split("".join(pieces))


@pytest.mark.parametrize(("start", "capped"), [(" \n<think>", True), ("<th<think>", False)])
def test_a_cap_counts_once_the_model_opens_the_tag(tiny, start, capped):
    tokenizer = Tokenizer((tiny / "tokenizer.json").read_text())
    guide = GrammarGuide(tokenizer, tokenizer.size, frozenset(), None, Thinking.MAYBE, 2, 0)
    forced = guide.forced(tokenizer.encode(f"{start}ab"))
    assert tokenizer.decode(forced) == "\n</think>\n\n" * capped


THINKER = (
    TEMPLATE
    + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif open %}<think>\n{% endif %}"
)


@pytest.mark.usefixtures("fitted_smol")
def test_reasoning_is_split_capped_and_free_of_the_schema():
    def message(**body):
        body = {
            "messages": HI,
            "max_tokens": 30,
            "temperature": 0,
            "chat_template_kwargs": {"open": True},
        } | body
        reply = server.post(H, **body)
        whole = reply["choices"][0]["message"]
        deltas = [event["choices"][0]["delta"] for event in server.events(H, **body)]
        for field in ("content", "reasoning", "reasoning_content"):
            assert "".join(delta.get(field, "") for delta in deltas) == whole.get(field, "")
        return whole.get("reasoning", ""), whole["content"]

    with serving(SMOL, "--weights", "int8", "--chat-template", THINKER) as server:
        apples = {"logit_bias": {"11977": 100}, "max_tokens": 3}
        assert message(**apples) == (" apple" * 3, "")
        assert message(**apples, reasoning_effort="none") == ("", " apple" * 3)
        assert message(**apples, chat_template_kwargs={}) == ("", " apple" * 3)
        reasoning, content = message(
            logit_bias={"11977": 100}, thinking_token_budget=2, guided_json=OK
        )
        assert reasoning == " apple" * 2 + "\n" and json.loads(content).keys() == {"ok"}
        opens = {"logit_bias": {"44": 100}, "chat_template_kwargs": {}}  # "<"
        assert message(**opens, thinking_token_budget=9, max_tokens=3) == ("", "<<<")
        reasoning, content = message(**opens, thinking_token_budget=2, guided_choice=["yes"])
        assert (reasoning, content) == ("<<\n", "yes")
