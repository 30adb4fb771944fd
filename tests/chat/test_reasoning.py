"""Reasoning goes back where the model wrote it, and nothing of it reaches the content."""

import json
from functools import cache

import pytest
from checkpoints import edited
from dialects import Player, Refused, Reply
from servers import HI, H

from chairlift.chat.effort import efforts_in, nearest

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
OPEN = TURNS + "<|im_start|>assistant\n"
TEMPLATES = {
    # As SmolLM3's, it has no place for calls or reasoning, and leaves the opening to the model.
    "inline": "{{ tools | tojson if tools }}{# <tool_call> #}"
    + OPEN
    + "{{ '<think>\\n\\n</think>\\n' if enable_thinking is false }}",
    "always": "{# </think> #}" + OPEN + "<think>\n",
    "efforts": "{% if reasoning_effort | default('xhigh') not in ('xhigh', 'medium', 'low') %}"
    "{{ raise_exception('') }}{% endif %}Effort: {{ reasoning_effort }}.{# </think> #}" + OPEN,
    "granite": "{{ tools }}{# <|tool_call|> #}{% if thinking and messages[0].role != 'system' %}"
    "Use <think></think> and <response></response>.{% endif %}" + OPEN,
    "plain": OPEN,
}
END = "<|im_end|>"
TOOLS = [{"type": "function", "function": {"name": "ping"}}]
CALL = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
ON, OFF = ({"chat_template_kwargs": {"enable_thinking": on}} for on in (True, False))


@pytest.fixture(scope="module")
def player(tiny, tmp_path_factory):
    (eos,) = json.loads((tiny / "tokenizer.json").read_text())["added_tokens"]
    names = ["<|im_start|>", END, "<think>", "</think>"]
    added = [
        eos | {"id": eos["id"] + 1 + n, "content": text, "special": n < 2}
        for n, text in enumerate(names)
    ]

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        edited(tiny, folder, "tokenizer.json", added_tokens=[eos, *added])
        return Player(
            edited(folder, folder, "tokenizer_config.json", chat_template=TEMPLATES[name])
        )

    return make


def after_a_call(**said):
    call = {"id": "1", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "pong"}
    return [*HI, {"role": "assistant", "tool_calls": [call], **said}, result]


@pytest.mark.parametrize(
    ("said", "settings", "written"),
    [
        ({"reasoning": "Hm.\n"}, {}, "<think>\nHm.\n</think>\n"),
        ({"reasoning_content": "Hm.", "content": "So."}, {}, "<think>\nHm.\n</think>\nSo.\n"),
        ({}, {}, "<think>\n\n</think>\n"),
        ({"content": "<think>a</think>"}, {}, "<think>a</think>\n"),
        ({"reasoning": "Hm."}, OFF, ""),
    ],
)
def test_a_call_comes_back_after_its_reasoning(player, said, settings, written):
    prompt = player("inline").prompt(after_a_call(**said), tools=TOOLS, **settings)
    assert f"assistant\n{written}{CALL}{END}" in prompt
    opened = prompt.rpartition("assistant\n")[2]
    assert opened.startswith("<think>\n") and opened.rstrip().endswith("\n</think>")


def test_a_conversation_with_no_reasoning_in_it_is_as_the_template_writes_it(player):
    messages = [*HI, {"role": "assistant", "content": "Yes."}, *HI]
    assert "think>" not in player("inline").prompt(messages)
    messages[1]["reasoning"] = "Hm."
    assert "\n<think>\nHm.\n</think>\nYes." in player("inline").prompt(messages)
    assert "Hm." not in player("plain").prompt(messages)


@pytest.mark.parametrize("name", ["inline", "plain"])
def test_an_invented_turn_ends_the_answer(player, name):
    assert player(name).say("Yes.<|im_start|>user\nAnd?") == Reply("", "Yes.")
    assert player(name).say("a<|im_start|>b", ignore_eos=True) == Reply("", "ab", [], "length")


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (f"<think>ab\n</think>\n{END}", {"thinking_token_budget": 2}),
        ("<think>ab<|im_start|>", {"guided_choice": ["yes"]}),
        ("</think>\nIt is 21.", {}),
        ("<think>a</think>\n</think>", {}),
        ("<think>a", OFF),
        ("<think>ab\n</think>\nAnd so.</think>", {"thinking_token_budget": 2}),
    ],
)
def test_what_would_leave_the_content_empty_or_marked_cannot_be_written(player, text, settings):
    with pytest.raises(Refused, match=r"^<"):
        player("inline").say(text, **settings)


def test_a_turn_that_ends_inside_its_reasoning_has_answered_there(player):
    say = player("inline").say
    assert say(f"<think>\nIt is 21.{END}") == Reply("It is 21.", "It is 21.")
    assert say(f"<think>So {CALL}{END}", tools=TOOLS)[1:] == ("So", [("ping", {})], "tool_calls")
    (stop,) = player("inline").tokenizer.encode(".")
    assert say("<think>A plan.", stop_token_ids=[stop]) == Reply("A plan", "")
    assert say("<think>It is 21.") == Reply("It is 21.", "", [], "length")
    assert say(f"<think>Nothing to add.</think>{END}") == Reply("Nothing to add.", "")


def test_an_answer_may_speak_of_the_markers(player):
    reply = player("inline").say(f"<think>a</think>Strip `<think>` and `</think>`.{END}")
    assert reply == Reply("a", "Strip `<think>` and `</think>`.")


@pytest.mark.parametrize(("thought", "closing"), [("ab", "\n</think>\n"), ("a\n", "</think>\n")])
def test_a_cap_closes_the_reasoning_as_the_template_shows(player, thought, closing):
    say, cap = player("inline").say, {"thinking_token_budget": 2}
    assert say(f"<think>{thought}{closing}Lima.{END}", **cap).content == "Lima."
    with pytest.raises(Refused):
        say("<think>ab</think>", **cap)


def test_a_model_with_no_switch_is_turned_off(player, caplog):
    assert player("always").say(f"a</think>b{END}", **ON) == Reply("a", "b")
    assert player("always").say(f"\n</think>\n\nb{END}", **OFF) == Reply("", "b")
    with pytest.raises(Refused):
        player("always").say("a", **OFF)
    assert not caplog.messages
    player("plain").prompt(HI, **ON)
    assert "not a reasoning model" in caplog.text


@pytest.mark.parametrize(
    ("asked", "told", "cap"),
    [
        ("low", "low", None),
        ("high", "xhigh", None),
        ("max", "xhigh", None),
        ("minimal", "low", 128),
    ],
)
def test_a_template_that_reads_the_effort_gets_its_nearest_level(player, asked, told, cap):
    assert f"Effort: {told}." in player("efforts").prompt(HI, reasoning_effort=asked)
    (job,) = player("efforts").api.open(H, {"messages": HI, "reasoning_effort": asked}).requests
    assert job.params.thinking_token_budget == cap


def test_some_effort_is_never_rounded_to_none():
    levels = efforts_in("{{ reasoning_effort in ['none', 'high'] }}", ["reasoning_effort"])
    assert [nearest(effort, levels) for effort in ("none", "minimal")] == ["none", "high"]


@pytest.mark.parametrize("on", [ON, {"reasoning_effort": "high"}])
def test_granites_switch_is_set_and_its_answer_unwrapped(player, on):
    granite, text = player("granite"), f"<think>a</think><response>b</response>{END}"
    assert "Use <think>" in granite.prompt(HI, **on) and "Use" not in granite.prompt(HI)
    assert granite.prompt([{"role": "system", "content": "s"}, *HI], **on).endswith("<think>")
    assert granite.say(text, **on) == granite.say(text, thinking_token_budget=1, **on)
    assert granite.say(text, **on) == Reply("a", "b")
    strict = [{"type": "function", "function": {"name": "ping", "strict": True}}]
    assert granite.say(text, tools=strict, **on) == Reply("a", "b")
    said = [{"role": "system", "content": "s"}, *after_a_call(reasoning="Hm.")]
    assert granite.prompt(said, **on).endswith("<think>") and "think>" not in granite.prompt(said)
    constrained = text.replace("</response>", "")
    assert granite.say(constrained, guided_choice=["b"], **on) == Reply("a", "b")
    assert granite.say(f"<response>b</response>{END}").content == "<response>b</response>"
