"""Calls and reasoning as Qwen3.5, Gemma 4, gpt-oss and LFM2 write them."""

import json
import random
from functools import cache

import jsonschema
import pytest
from checkpoints import EOS, TEMPLATE, edited
from dialects import EARLY_GEMMA, FAMILIES, KINDS, Player, Refused, Reply, checkpoint
from helpers import case
from servers import HI, serving

from chairlift import LLM, RequestError, SamplingParams
from chairlift.chat.template import ChatTemplate
from chairlift.chat.tools.dialects import dialect_of
from chairlift.chat.tools.dialects.hermes import HERMES
from chairlift.chat.tools.parser import CallParser
from chairlift.text.reasoning import ReasoningSplitter, Thinking

each_family = pytest.mark.parametrize("name", FAMILIES)
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return cache(
        lambda name, kind="special": checkpoint(tiny, tmp_path_factory.mktemp(name), name, kind)
    )


@pytest.fixture(scope="module")
def player(folder):
    return cache(lambda name, kind="special": Player(folder(name, kind)))


def tool(name, required=(), root=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": [*required], **dict(root)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PING = {"type": "function", "function": {"name": "ping"}}
WEATHER = tool("get-weather", ["city"], city=STRING, days=INTEGER, hot={"type": "boolean"})
TOOLS = [WEATHER, PING]
OSLO = ("get-weather", {"city": "Oslo", "days": 3, "hot": True})
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}

FINAL, NEXT = "<|channel|>final<|message|>", "<|end|><|start|>assistant"
ANALYSIS, TO = "<|channel|>analysis<|message|>", "<|channel|>commentary to=functions."


def qwen(name, **arguments):
    inner = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def gemma(text):
    return "<|tool_call>call:" + text.replace("~", '<|"|>') + "<tool_call|>"


def lfm(text):
    return f"<|tool_call_start|>{text}<|tool_call_end|>"


# How each family reasons, starts an answer, and calls.
REASONS = {
    "qwen": "{}</think>\n\n",
    "gemma": "<|channel>thought\n{}<channel|>",
    "harmony": ANALYSIS + "{}" + NEXT,
    "lfm": "<think>{}</think>\n\n",
}
ANSWERS = dict.fromkeys(FAMILIES, "") | {"harmony": FINAL}
MARGINS = {"qwen": "\n", "gemma": "\n", "harmony": "", "lfm": ""}  # before a forced closing
CALLS = {
    "qwen": qwen("get-weather", city="Oslo", days=3, hot=True),
    "gemma": gemma("get-weather{city:~Oslo~,days:3,hot:true}"),
    "harmony": f"{TO}get-weather <|constrain|>json<|message|>{json.dumps(OSLO[1])}",
    "lfm": lfm("[get-weather(city='Oslo', days=3, hot=True)]"),
}


def stop(name):
    return FAMILIES[name].stops[-1]


@each_family
@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(
    "settings",
    [
        {"tools": TOOLS},
        {"tools": [strict(WEATHER), PING]},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get-weather"}}},
        {"tools": TOOLS, "guided_choice": ["Cold."]},
    ],
    ids=["auto", "strict", "required", "named", "format"],
)
def test_a_model_reasons_and_then_calls_or_answers(player, name, kind, settings):
    def say(text):
        text = REASONS[name].format("Hm.") + text + stop(name)
        return player(name, kind).say(text, **settings, **THINKING)

    assert say(CALLS[name]) == Reply("Hm.", "", [OSLO], "tool_calls")
    if "tool_choice" in settings:
        with pytest.raises(Refused):
            say(ANSWERS[name] + "Cold.")
    else:
        assert say(ANSWERS[name] + "Cold.") == Reply("Hm.", "Cold.")
    if settings != {"tools": TOOLS}:
        with pytest.raises(Refused):
            say(CALLS[name].replace("3", "x"))


@pytest.mark.parametrize("name", ["qwen", "gemma", "lfm"])
@each_kind
def test_text_may_come_before_parallel_calls(player, name, kind):
    text = "Let me see.\n" + CALLS[name] + "\n" * (name == "qwen") + CALLS[name]
    text = text.replace("]<|tool_call_end|><|tool_call_start|>[", ", ") + stop(name)
    say, quiet = player(name, kind).say, {"chat_template_kwargs": {"enable_thinking": False}}
    for tools in (TOOLS, [strict(WEATHER)]):
        assert say(text, tools=tools, **quiet) == Reply("", "Let me see.", [OSLO] * 2, "tool_calls")
    assert say(text, tools=TOOLS, parallel_tool_calls=False, **quiet).calls == [OSLO]
    with pytest.raises(Refused):
        say(text, tools=[strict(WEATHER)], parallel_tool_calls=False, **quiet)


@each_kind
@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (f"{FINAL}a", Reply("", "a")),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}c", Reply("a\n\nb", "c")),
        (f"<|channel|>commentary<|message|>a{NEXT}{FINAL}b<|end|>", Reply("", "a\n\nb")),
        ("<|channel|>final <|constrain|>json<|message|>{}", Reply("", "{}")),
        (f"<|channel|>commentary<|message|>a{NEXT}{TO}ping<|message|>{{}}", Reply("", "a", [1])),
        (" to=functions.ping<|channel|>commentary json<|message|>{}", Reply("", "", [1])),
        (
            f"{ANALYSIS}a{NEXT} to=functions.ping<|channel|>analysis<|message|>{{}}",
            Reply("a", "", [1]),
        ),
        ("<|channel|>analysis to=functions.ping code<|message|>\n{}", Reply("", "", [1])),
        (f"{TO}ping<|message|>{{x}}", Reply("", f"{TO}ping<|message|>{{x}}")),
        (f"{ANALYSIS}a{NEXT}<|channel|>fin", Reply("a", "")),
        ("today, with no header", Reply("", "today, with no header")),
        ("to=" + "x" * 600, Reply("", "to=" + "x" * 600)),
    ],
)
def test_harmony_sends_each_message_where_its_header_says(player, kind, text, reply):
    if reply.calls:
        reply = reply._replace(calls=[("ping", {})], finish="tool_calls")
    assert player("harmony", kind).say(text + "<|call|>", tools=TOOLS) == reply


def test_a_constrained_answer_may_spell_the_end_of_a_message(player):
    reply = player("harmony", "plain").say(f"{FINAL}a<|end|>b<|return|>", guided_regex=".*")
    assert reply == Reply("", "a<|end|>b")


TYPED = tool(
    "f",
    root={"$defs": {"Code": STRING}},
    text=STRING,
    count=INTEGER,
    code={"$ref": "#/$defs/Code"},
    maybe={"anyOf": [STRING, {"type": "null"}]},
    either={"enum": ["3", 4]},
    items={"type": "array"},
)
DEEP = "[" * 2000 + "]" * 2000


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen", qwen("f", text=3, count=3, code=7), {"text": "3", "count": 3, "code": "7"}),
        ("qwen", qwen("f", text="\n a\n", maybe=None), {"text": "\n a\n", "maybe": None}),
        ("qwen", qwen("f", maybe=3, either=3), {"maybe": "3", "either": "3"}),
        ("qwen", qwen("f", either=4, items=["a", True]), {"either": 4, "items": ["a", True]}),
        ("qwen", qwen("f", text='"</tool_call>', count="many"), {"text": '"</tool_call>', "count": "many"}),
        ("qwen", qwen("f", count="nan", items=DEEP), {"count": "nan", "items": DEEP}),
        ("qwen", "<tool_call><function=f><parameter=count>3</parameter></function>", {"count": 3}),
        ("qwen", qwen("f", count="007", items="(1)"), {"count": "007", "items": "(1)"}),
        ("qwen", qwen("g"), None),
        ("qwen", qwen("f", text="a")[:-30], None),
        ("qwen", '<tool_call>{"name": "f"}</tool_call>', None),
        ("gemma", gemma(r'f{text:~a\n"}<tool_call|>~}'), {"text": r'a\n"}<tool_call|>'}),
        ("gemma", gemma("f{ a b : [1.5,None,{~k:~:~~}], c:-2e3}"), {"a b": [1.5, None, {"k:": ""}], "c": -2e3}),
        ("gemma", gemma("f{text:Oslo}"), None),
        ("gemma", gemma("f{count:1e999}"), None),
        ("gemma", gemma("f[]"), None),
        ("gemma", gemma(f"f{{items:{DEEP}}}"), None),
        ("lfm", lfm("[f(from='a\\'\\n\\x41\\d', b=\"\\ud83e\\udd8a\",)]"), {"from": "a'\nA\\d", "b": "🦊"}),
        ("lfm", lfm("[f(a=(1, None), b={'k': null, 2: false})]"), {"a": [1, None], "b": {"k": None, "2": False}}),
        ("lfm", lfm("f(a='<|tool_call_end|>', b='''it's\n''')"), {"a": "<|tool_call_end|>", "b": "it's\n"}),
        ("lfm", lfm('[{"name": "f", "arguments": {"a": 1}}]'), {"a": 1}),
        ("lfm", lfm("[f('positional')]"), None),
        ("lfm", lfm("[f(a=open('x'))]"), None),
        ("lfm", lfm("[f(a=1+1)]"), None),
        ("lfm", lfm("[f(a='\\ud800')]"), None),
        ("lfm", lfm("[f(), g()]"), None),
        ("lfm", lfm(f"[f(a={DEEP})]"), None),
        ("harmony", TO + 'f<|message|>{"a": {"b": "}\\"{"}}', {"a": {"b": '}"{'}}),
        ("harmony", TO + 'f<|message|>{"a": ' + DEEP + "}", None),
    ],
    ids=lambda value: str(value)[:40],
)  # fmt: skip
def test_arguments_are_read_or_the_call_stays_text(name, text, arguments):
    for pieces in ([text], text):
        parser = CallParser(dialect_of(FAMILIES[name].template), [TYPED])
        parts = [*(parser.push(piece, False) for piece in pieces), parser.push("", True)]
        calls = [json.loads(call.arguments) for _, found in parts for call in found]
        expected = (text, []) if arguments is None else ("", [arguments])
        assert ("".join(shown for shown, _ in parts), calls) == expected


@each_family
def test_any_cutting_of_a_damaged_stream_gives_the_same(name):
    dialect, rng, outcomes = dialect_of(FAMILIES[name].template), random.Random(0), set()
    parts = [REASONS[name].format("a"), ANSWERS[name], CALLS[name], CALLS[name], " b\n", "\\", '"']

    def read(pieces, thinking):
        splitter, parser = ReasoningSplitter(thinking, dialect.markers), CallParser(dialect, TOOLS)
        reasoning, answer = zip(*map(splitter.push, pieces), splitter.flush(), strict=True)
        shown, calls = zip(
            *(parser.push(a, False) for a in answer), parser.push("", True), strict=True
        )
        return "".join(reasoning), "".join(shown), [call for found in calls for call in found]

    for _ in range(150):
        chosen = rng.choices(parts + FAMILIES[name].markers, k=5)
        text = "".join(p[: rng.randint(0, len(p))] if rng.random() < 0.2 else p for p in chosen)
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        thinking = rng.choice(list(Thinking))
        whole = read([text], thinking)
        assert whole == read(pieces, thinking) == read(text, thinking)
        outcomes.add(bool(whole[2]))
    assert outcomes == {True, False}


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
LEAVES = [
    {"type": "string", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 3, "description": "<eos>"},
    {"type": "string", "pattern": r"^[a-c/]{2}-\d$"},
    {"type": "string", "pattern": "ab", "maxLength": 4},
    {"type": "integer", "minimum": -5, "maximum": 900},
    {"type": "number", "minimum": 0.5, "maximum": 2},
    {"type": ["boolean", "null"]},
    {"enum": ["3", "grün", "it's \"\\\n", "", 4, None, True]},
    {"const": "true"},
    {"$ref": "#/$defs/Node"},
    {"type": "array", "items": {"$ref": "#/$defs/Node/properties/next"}, "maxItems": 1},
    {"anyOf": [{"type": "string", "pattern": "^[0-9a]$"}, {"type": "integer", "minimum": 7, "maximum": 8}]},
    {"type": "object", "additionalProperties": {"type": "boolean"}},
    {},
]  # fmt: skip


def random_schema(rng, depth):
    kind = rng.choice(["leaf", "leaf", "object", "array", "anyOf"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice(LEAVES)
    one, other = random_schema(rng, depth - 1), random_schema(rng, depth - 1)
    if kind == "object":
        properties = {"z": one, "a: b": other}
        return {"properties": properties, "required": ["z"], "type": "object"}
    if kind == "array":
        least = rng.randrange(3)
        return {"type": "array", "items": one, "minItems": least, "maxItems": rng.randint(least, 2)}
    return {"anyOf": [one, other]}


def random_writer(rng, tokenizer, name):
    """It favours marks, since they end things and are where a parser would go wrong."""
    marks = tokenizer.encode("\"'\\,:]})\n3" + "".join(FAMILIES[name].markers) + stop(name))
    endings = [tokenizer.encode(text) for text in ("\n</parameter>", '<|"|>', "<tool_call|>")]
    exponents, plan = tokenizer.encode("eE"), []

    def choose(allowed):
        if not plan and rng.random() < 0.2:
            plan.extend(rng.choice(endings))
        if plan and plan[0] in allowed:
            return plan.pop(0)
        plan.clear()
        allowed = [t for t in allowed if t not in exponents] or allowed  # 1e999 is no float
        return rng.choice((rng.random() < 0.5 and [t for t in marks if t in allowed]) or allowed)

    return choose


@each_family
@each_kind
def test_whatever_the_grammar_allows_parses_and_validates(player, name, kind):
    rng = random.Random(name + kind)
    choose = random_writer(rng, player(name, kind).tokenizer, name)
    for _ in range(12):
        properties = {key: random_schema(rng, 2) for key in ("from", "b", "b2")}
        called = tool("f.g", rng.sample([*properties], 2), {"$defs": {"Node": NODE}}, **properties)
        reply = player(name, kind).play(
            choose, tools=[called], tool_choice="required", reasoning_effort="none"
        )
        assert reply.calls and not reply.content, reply
        for _, arguments in reply.calls:
            jsonschema.validate(arguments, called["function"]["parameters"])


@each_family
@each_kind
def test_a_string_may_have_a_high_limit(player, name, kind):
    city = STRING | {"minLength": 2, "maxLength": 8000}
    tools = [tool("get-weather", city=city, days=INTEGER, hot={})]
    text = REASONS[name].format("") * (name == "qwen") + CALLS[name]
    reply = player(name, kind).say(text + stop(name), tools=tools, tool_choice="required")
    assert reply.calls == [OSLO]


@pytest.mark.parametrize(
    ("name", "schema", "named"),
    [
        *((name, {"$ref": "#/$defs/Gone"}, "Gone") for name in FAMILIES),
        ("qwen", {"const": "a</parameter>"}, "in this form"),
        ("gemma", {"const": 'a<|"|>'}, "in this form"),
        ("gemma", False, "no value"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(player, name, schema, named):
    tools = [tool("f", ["x"], x=schema)]
    with pytest.raises(RequestError, match=f"not supported.*({named})"):
        player(name).say("", tools=tools, tool_choice="required")
    assert player(name).say(stop(name), tools=tools, reasoning_effort="none") == Reply()


@each_family
def test_a_name_that_the_form_cannot_spell_is_refused(player, name):
    with pytest.raises(RequestError, match="name 'a<b'"):
        player(name).say("", tools=[tool("a<b")], tool_choice="required")


@each_family
@pytest.mark.parametrize("format_", [{}, {"guided_choice": ["yes"]}], ids=["free", "constrained"])
def test_reasoning_is_capped(player, name, format_):
    def say(thought):
        text = REASONS[name].replace("\n{}", "{}").format(thought) + ANSWERS[name] + "yes"
        return player(name).say(text + stop(name), thinking_token_budget=2, **format_, **THINKING)

    assert say("ab" + MARGINS[name]) == Reply("ab" + MARGINS[name], "yes")
    with pytest.raises(Refused, match="c"):
        say("abc")


def test_harmony_cannot_open_more_reasoning_to_pass_its_cap(player):
    for text in (f"{ANALYSIS}abc{NEXT}{ANALYSIS}", f"{ANALYSIS}a{NEXT}{ANALYSIS}bcd"):
        with pytest.raises(Refused):
            player("harmony").say(text, thinking_token_budget=3)


@pytest.mark.parametrize(
    ("asked", "told", "cap"),
    [(None, "medium", None), ("low", "low", None), ("max", "high", None), ("minimal", "low", 128)],
)
def test_the_effort_reaches_harmonys_template(player, asked, told, cap):
    assert f"Effort: {told}." in player("harmony").prompt(HI, reasoning_effort=asked)
    body = {"messages": HI, "reasoning_effort": asked}
    (job,) = player("harmony").api.open("/v1/chat/completions", body).requests
    assert job.params.thinking_token_budget == cap


def test_an_effort_turns_gemmas_thinking_on(player):
    assert "<|think|>" in player("gemma").prompt(HI, reasoning_effort="high")
    assert "<|think|>" not in player("gemma").prompt(HI)


@each_family
@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_turned_off(player, name, off):
    assert player(name).say(f"{ANSWERS[name]}a{stop(name)}", **off) == Reply("", "a")
    if name in ("harmony", "lfm"):  # no template of theirs has a switch
        with pytest.raises(Refused):
            player(name).say(REASONS[name].format("a"), **off)


@each_family
def test_every_stop_token_stops_and_the_models_identity_is_kept(player, name):
    for token in FAMILIES[name].stops:
        assert player(name).say(f"{ANSWERS[name]}a{token}b", reasoning_effort="none") == Reply(
            "", "a"
        )
    assert player(name).model.eos_ids == {EOS}


def test_only_harmony_goes_on_after_the_end_of_a_message(player, folder, tmp_path):
    end = player("harmony").tokenizer.added["<|end|>"]
    listed = edited(folder("harmony"), tmp_path, eos_token_id=[EOS, end])
    assert Player(listed).say(f"{ANALYSIS}a{NEXT}{FINAL}b<|return|>") == Reply("a", "b")
    other = Player(edited(listed, listed, "tokenizer_config.json", chat_template="{{ tools }}a"))
    assert other.say("a<|channel|><|return|>b<|end|>c") == Reply("", "ab")


def round_of(tag):
    def call(name, arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {"id": name + tag, "type": "function", "function": function}

    calls = [call("get-weather", AWKWARD), call("ping", {})]
    said = {"content": f"say{tag}", "reasoning": f"think{tag}", "tool_calls": calls}
    return [
        {"role": "user", "content": f"ask{tag}"},
        {"role": "assistant", **said},
        {"role": "tool", "tool_call_id": f"ping{tag}", "content": f"pong{tag}"},
        {"role": "tool", "tool_call_id": f"get-weather{tag}", "content": f"sleet{tag}"},
    ]


AWKWARD = {"city": 'it\'s "3"\n\\ é', "days": 3, "hot": False}
HISTORY = [
    {"role": "developer", "content": "rule1"},
    *round_of("1"),
    {"role": "assistant", "content": "answer1"},
    {"role": "system", "content": "rule2"},
    *round_of("2"),
]


@each_family
def test_history_renders_with_nothing_lost(player, name):
    prompt = player(name).prompt(HISTORY, tools=TOOLS, **THINKING)
    order = [
        "rule1",
        "ask1",
        "sleet1",
        "pong1",
        "answer1",
        "ask2",
        "think2",
        "say2",
        "sleet2",
        "pong2",
    ]
    assert sorted(order, key=prompt.index) == order
    assert all(prompt.count(word) == 1 for word in (*order, "say1", "rule2"))
    parser = CallParser(dialect_of(FAMILIES[name].template), TOOLS)
    calls = parser.push(prompt[prompt.index("ask1") :], True)[1]
    expected = [("get-weather", AWKWARD), ("ping", {})] * 2
    assert [(call.name, json.loads(call.arguments)) for call in calls] == expected


def test_gemmas_results_are_named_and_leave_its_turn_open(player):
    early = ChatTemplate({"default": EARLY_GEMMA}, {}).render(HISTORY, {})
    for prompt in (player("gemma").prompt(HISTORY), early):
        assert prompt.endswith(
            "get-weather=sleet2;<|tool_response>ping=pong2;<|channel>thought\n<channel|>"
        )
        assert "say1" in prompt and "say2" in prompt
    assert player("gemma").say("a<channel|>b<turn|>", messages=HISTORY, **THINKING) == Reply(
        "a", "b"
    )


@each_family
def test_the_library_gives_no_markup(folder, name):
    with LLM(folder(name)) as llm:
        added = llm.loaded.model.tokenizer.added
        opening = {"gemma": added.get("<|channel>"), "lfm": added.get("<think>")}.get(name)
        bias = {ord("a") - ord("!"): 50} | ({opening: 20} if opening else {})
        params = SamplingParams(choice=["yes"], thinking_token_budget=2, logit_bias=bias, seed=0)
        (result,) = llm.chat([HI], params, enable_thinking=True)
    assert result.reasoning == "aa" + MARGINS[name]
    assert (result.text, result.finish_reason) == ("yes", "stop")


JSON_FORMS = {"hermes": "<tool_call>", "llama3": 'ipython "parameters"', "granite": "<|tool_call|>"}


@pytest.mark.parametrize(
    "name", [case(name, quick=name in ("qwen", "llama3")) for name in (*FAMILIES, *JSON_FORMS)]
)
def test_a_round_trip_through_the_sdk(folder, tiny, name):
    if name in FAMILIES:
        model, template = folder(name), FAMILIES[name].template
    else:
        model, template = tiny, "{{ tools }}" + JSON_FORMS[name] + TEMPLATE
    city = tool("get-weather", ["city"], city={"enum": ["3", "Bern"]})
    ask = {"model": "m", "tools": [city], "seed": 0, "reasoning_effort": "low"}
    ask["extra_body"] = {"thinking_token_budget": 2}
    ask["logit_bias"] = {str(ord("a") - ord("!")): 50}
    forced = ask | {"messages": HI, "tool_choice": "required", "parallel_tool_calls": False}
    with serving(model, "--chat-template", template) as server:
        message = server.sdk.chat.completions.create(**forced).choices[0].message
        with server.sdk.chat.completions.stream(**forced) as stream:
            streamed = stream.get_final_completion().choices[0].message
        (call,), (same,) = message.tool_calls, streamed.tool_calls
        assert json.loads(call.function.arguments)["city"] in ("3", "Bern")
        assert same.function.arguments == call.function.arguments and message.content is None
        result = {"role": "tool", "tool_call_id": call.id, "content": "sleet"}
        history = [*HI, message.model_dump(), result]
        choice = {"type": "choice", "choice": ["Cold."]}
        reply = server.sdk.chat.completions.create(
            messages=history, response_format=choice, tool_choice="none", **ask
        )
        tokens = server.post("/tokenize", messages=history, tools=[city])["tokens"]
        prompt = server.post("/detokenize", tokens=tokens)["prompt"]
    assert reply.choices[0].message.content == "Cold." and "sleet" in prompt
    parser = CallParser(
        HERMES if name == "llama3" else dialect_of(template), [city]
    )  # as spelled out
    assert parser.push(prompt.partition("Hi")[2], True)[1] == [
        ("get-weather", call.function.arguments)
    ]
