"""Calls as Qwen3-Coder, Mistral and Phi-4-mini write them, and tools as templates show them."""

import json
from functools import cache
from typing import Literal

import pydantic
import pytest
from checkpoints import EOS, edited
from dialects import KINDS, Player, Refused, Reply
from servers import HI

from chairlift.chat.tools.dialects.gemma4 import Gemma4
from chairlift.chat.tools.dialects.granite import Granite
from chairlift.chat.tools.dialects.harmony import Harmony
from chairlift.chat.tools.dialects.hermes import HERMES
from chairlift.chat.tools.dialects.phi4 import Phi4
from chairlift.chat.tools.dialects.qwen35 import Qwen35
from chairlift.chat.tools.functions import read_tools
from chairlift.chat.tools.parser import CallParser

# Mistral's refuse ids of another length, and any turn with no answer or with two.
MISTRAL = """\
{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{{- raise_exception('order') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}
{{ tools | tojson if tools }}{% for m in messages %}
{% for i in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] | select | list %}
{{- raise_exception('id') if i | length != 9 }}{% endfor %}
{% if m.tool_calls %}CALLS{% else %}({{ m.role }} {{ m.tool_call_id }}){{ m.content }}{% endif %}
{% endfor %}"""
EACH = "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}ID[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
TEMPLATES = {
    "nemo": MISTRAL.replace(
        "CALLS", "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
    ),
    "small": MISTRAL.replace("CALLS", EACH.replace("ID", "[CALL_ID]{{ c.id }}")),
    "ministral": MISTRAL.replace("CALLS", "{{ m.content }}" + EACH.replace("ID", "")),
    "phi": "{% for m in messages %}({{ m.role }}){{ m.content }}"
    "{{ '<|tool|>' + m['tools'] + '<|/tool|>' if 'tools' in m }}{% endfor %}",
    "coder": "{{ tools | tojson }}{% for m in messages %}({{ m.role }}){{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    "</function></tool_call>{% endfor %}{% endfor %}",
    "unknown": "{{ tools }}<function name=...>{% for m in messages %}{{ m.content }}{% endfor %}",
}
MARKERS = {
    "nemo": ["[TOOL_CALLS]"],
    "small": ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    "ministral": ["[TOOL_CALLS]", "[ARGS]"],
    "phi": ["<|tool_call|>", "<|/tool_call|>"],
    "coder": ["<tool_call>", "</tool_call>"],
}
ONE = '{"name": "weather", "arguments": {"days": 3}}'
XML = "<function=weather>\n<parameter=days>\n3\n</parameter>\n</function>"
TWO_CALLS = {
    "nemo": f"[TOOL_CALLS][{ONE}, {ONE}]",
    "small": '[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"days": 3}' * 2,
    "ministral": '[TOOL_CALLS]weather[ARGS]{"days": 3}' * 2,
    "phi": f"<|tool_call|>[{ONE}, {ONE}]",
    "coder": f"<tool_call>\n{XML}\n</tool_call>\n<tool_call>\n{XML}\n</tool_call>",
}
CALLED = ("weather", {"days": 3})


def weather(days: int):
    """Gives the forecast."""


(TOOL,), _ = read_tools([weather], None)
STRICT = TOOL | {"function": TOOL["function"] | {"strict": True}}


@pytest.fixture(scope="module")
def player(tiny, tmp_path_factory):
    (eos,) = json.loads((tiny / "tokenizer.json").read_text())["added_tokens"]

    @cache
    def make(name, kind="special"):
        tokens = enumerate(MARKERS.get(name, ()) if kind != "plain" else (), EOS + 1)
        added = [eos | {"id": i, "content": t, "special": kind == "special"} for i, t in tokens]
        folder = tmp_path_factory.mktemp(name)
        edited(tiny, folder, "tokenizer.json", added_tokens=[eos, *added])
        return Player(
            edited(folder, folder, "tokenizer_config.json", chat_template=TEMPLATES[name])
        )

    return make


@pytest.mark.parametrize("name", TWO_CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_calls_are_read_free_strict_and_forced(player, name, kind):
    model = player(name, kind)
    text = TWO_CALLS[name] + model.tokenizer.decode([EOS])
    for tool in (TOOL, STRICT):
        reply = model.say(f"Let me see.{text}", tools=[tool])
        assert reply == Reply("", "Let me see.", [CALLED] * 2, "tool_calls")
    assert model.say(text, tools=[TOOL], tool_choice="required").calls == [CALLED] * 2
    with pytest.raises(Refused):
        model.say(text.replace('": 3', '": x').replace("\n3", "\nx"), tools=[STRICT])


def round_of(tag, text):
    calls = [
        {"id": f"call_{tag}{n}", "function": {"name": "weather", "arguments": {"days": n}}}
        for n in (1, 2)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"got{c['id']}"} for c in calls]
    said = {"role": "assistant", "content": text, "tool_calls": calls}
    return [{"role": "user", "content": f"ask{tag}"}, said, *reversed(results)]


@pytest.mark.parametrize("name", TWO_CALLS)
def test_history_renders_with_nothing_lost(player, name):
    answer = {"role": "assistant", "content": "answerB"}
    history = [*round_of("A", "sayA"), *round_of("B", "sayB"), answer, *round_of("C", "")]
    prompt = player(name).prompt(history, tools=[TOOL])
    order = [w for t in "ABC" for w in (f"ask{t}", f"gotcall_{t}1", f"gotcall_{t}2")]
    assert sorted(order, key=prompt.index) == order
    assert all(prompt.count(word) == 1 for word in ("sayA", "sayB", "answerB", "forecast"))
    dialect = player(name).model.template.dialect({})
    calls = CallParser(dialect, [TOOL]).push(prompt[prompt.index("askA") :], True)[1]
    assert [json.loads(call.arguments)["days"] for call in calls] == [1, 2] * 3
    if name == "small":
        assert "[CALL_ID]call00004" in prompt and "(tool call00004)gotcall_B2" in prompt


@pytest.mark.parametrize(
    ("dialect", "text", "shown", "calls"),
    [
        (Qwen35(), f"I will look.\n{XML}\n</tool_call>", "I will look.", 1),
        (Qwen35(), f"a {XML} b", "a  b", 1),
        (Qwen35(), f"a <tool_call>\n{XML}\n{XML}\n</tool_call>b", "a \nb", 2),
        (Qwen35(), XML.replace("weather", "other"), None, 0),
        (Qwen35(), "</tool_call>", None, 0),
        (HERMES, '<tool_call>{"name": "weather", "arguments": "{\\"days\\": 3}"}</tool_call>', "", 1),
        (HERMES, '<tool_call>{"name": "weather", "arguments": "3"}</tool_call>', None, 0),
        (HERMES, f"<tool_call>[{ONE}, {ONE}]</tool_call>", "", 2),
        (Granite(), f"<tool_call>[{ONE}]</tool_call>", "", 1),
        (Phi4(), f"<|tool_call|>[{ONE}]<|/tool_call|>", "", 1),
        (Phi4(), f"[{ONE}]", "", 1),
        (Phi4(), f"You would send [{ONE}], if at all.", None, 0),
        (HERMES, f" {ONE}", "", 1),
        (HERMES, f"{ONE} would do it.", None, 0),
        (Qwen35(), f"I use <function=weather> now.<tool_call>{XML}</tool_", "I use <function=weather> now.", 1),
        (Qwen35(), f"<tool_call><function=weather></tool_call><tool_call>{XML}", "<tool_call><function=weather></tool_call>", 1),
        (Phi4(), '[{"name": "weather", "kind": "noun"}]', None, 0),
    ],
)  # fmt: skip
def test_forms_that_real_models_slip_into(dialect, text, shown, calls):
    for pieces in ([text], text):
        parser = CallParser(dialect, [TOOL])
        parts = [*(parser.push(piece, False) for piece in pieces), parser.push("", True)]
        found = [(call.name, json.loads(call.arguments)) for _, some in parts for call in some]
        assert "".join(part for part, _ in parts) == (text if shown is None else shown)
        assert found == [CALLED] * calls


def test_an_answer_in_its_format_is_never_taken_for_a_call(player):
    text = f"[{ONE}]"
    reply = player("phi").say(text, tools=[TOOL], guided_choice=[text + "."])
    assert (reply.content, reply.calls) == (text, [])


@pytest.mark.parametrize("name", ["nemo", "small", "ministral"])
@pytest.mark.parametrize("kept", [2, 4], ids=["call", "results"])
@pytest.mark.parametrize("role", ["user", "system"])
def test_a_turn_that_was_interrupted_is_no_dead_end(player, name, kept, role):
    history = [*round_of("A", "")[:kept], {"role": role, "content": "Stop."}]
    assert "Stop." in player(name).prompt(history, tools=[TOOL])


def test_a_form_that_is_not_used_gets_one_warning(player, caplog):
    for _ in range(2):
        assert "<tool_call>" in player("unknown").prompt(HI, tools=[TOOL])
    assert len([message for message in caplog.messages if "form of tool call" in message]) == 1


class Address(pydantic.BaseModel):
    street: str


class Tree(pydantic.BaseModel):
    branches: list["Tree"]


def ship(
    to: Address,
    speed: Literal["slow", "fast"] | None = None,
    tries: Literal[7, 8] = 7,
    type: str | int = "box",
    tree: Tree | None = None,
):
    """Ships it."""


@pytest.mark.parametrize("dialect", [Gemma4(), Harmony()])
def test_references_and_choices_are_shown(dialect):
    tools, _ = read_tools([ship], None)
    before = json.dumps(tools)
    (shown,) = dialect.shown(tools)
    properties, text = (
        shown["function"]["parameters"]["properties"],
        shown["function"]["description"],
    )
    assert properties["to"]["properties"] == {"street": {"type": "string"}}
    assert properties["speed"] == {"type": "string", "enum": ["slow", "fast"], "nullable": True}
    assert all(f"Schema of {name} is" in text for name in ("tries", "type"))
    assert "Schema of to" not in text and 'References are to {"$defs"' in text
    assert properties["tries"]["default"] == ("7" if isinstance(dialect, Harmony) else 7)
    assert json.dumps(tools) == before


def test_references_that_double_at_each_step_stay_small():
    pair = lambda n: {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/{n}"})}  # noqa: E731, RUF024
    schema = pair(0) | {"$defs": {str(n): pair(n + 1) for n in range(40)}}
    tools, _ = read_tools([{"name": "f", "parameters": schema}], None)
    assert len(json.dumps(Gemma4().shown(tools))) < 100_000
