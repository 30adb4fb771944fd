"""Tools in the library, and replies that are held to their schemas."""

import asyncio
import json
import threading
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal

import pydantic
import pytest
from apis import CHAT, Api
from checkpoints import edited
from helpers import greedy
from servers import HI

from chairlift import LLM, AsyncLLM, RequestError, SamplingParams
from chairlift.chat import reply_form
from chairlift.chat.tools.functions import read_tools


def weather(city: Literal["Bern", "Oslo"], days: Annotated[int, pydantic.Field(ge=1, le=3)] = 1):
    """Gives the forecast.

    It is never wrong.
    """


class Note(pydantic.BaseModel):
    """Keeps a note."""

    text: str


FUNCTION = {
    "name": "weather",
    "description": "Gives the forecast.\n\nIt is never wrong.",
    "parameters": {
        "additionalProperties": False,
        "properties": {
            "city": {"enum": ["Bern", "Oslo"], "type": "string"},
            "days": {"default": 1, "maximum": 3, "minimum": 1, "type": "integer"},
        },
        "required": ["city"],
        "type": "object",
    },
}
TOOL = {"type": "function", "function": FUNCTION}
FORCED = {"tools": [weather], "tool_choice": weather}


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    folder = edited(tiny, tmp_path_factory.mktemp("long"), max_position_embeddings=2048)
    with LLM(folder, threads=1) as llm:
        llm.folder = folder
        yield llm


def test_every_way_to_give_a_tool_is_the_same_tool():
    anthropic = {key.replace("parameters", "input_schema"): v for key, v in FUNCTION.items()}
    ways = [weather, TOOL, FUNCTION, {"type": "function", **FUNCTION}, anthropic]
    assert read_tools(ways, None)[0] == [TOOL] * len(ways)
    note, bound = (each["function"] for each in read_tools([Note, partial(weather)], None)[0])
    assert (note["description"], note["parameters"]["required"]) == ("Keeps a note.", ["text"])
    assert bound == FUNCTION
    (held,), _ = read_tools([partial(takes_a_lock, lock=threading.Event())], None)
    assert held["function"]["parameters"]["properties"] == {"seconds": {"type": "integer"}}


def takes_a_lock(lock: threading.Event, seconds: int): ...


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tools": weather}, "must be a list"),
        ({"tools": [lambda: 0]}, "has no name"),
        ({"tools": [takes_a_lock]}, "takes_a_lock has no JSON Schema"),
        ({"tools": [weather], "tool_choice": "other"}, "must name one of the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
    ],
)
def test_a_bad_tool_is_named(llm, settings, named):
    with pytest.raises(RequestError, match=named):
        llm.chat("Hi", **settings)


def test_a_raw_prompt_has_no_place_for_tools(llm):
    with pytest.raises(RequestError, match="needs a list of messages"):
        llm.stream("Hi", tools=[weather])


def test_every_call_of_the_library_gives_the_same_calls_as_the_server(llm):
    async def awaited():
        async with AsyncLLM(llm.folder, threads=1) as engine:
            streamed = [d async for d in engine.stream(HI, greedy(200), **FORCED)]
            return (await engine.generate(HI, greedy(200), **FORCED)), streamed

    (result,) = llm.chat("Hi", greedy(200), **FORCED)
    (call,) = result.tool_calls
    assert (call.name, result.text, result.finish_reason) == ("weather", "", "stop")
    assert call.arguments["city"] in ("Bern", "Oslo")
    whole, streamed = asyncio.run(awaited())
    assert whole.choices == next(llm.as_completed([HI], greedy(200), **FORCED)).choices
    for deltas in (streamed, llm.stream(HI, greedy(200), **FORCED)):
        assert [each for delta in deltas for each in delta.tool_calls] == whole.tool_calls == [call]
    body = {"messages": HI, "tools": [TOOL]}
    assert Api({llm.inputs: ()}).open(CHAT, body).requests[0].tokens == result.prompt_token_ids


def test_a_results_calls_go_back_as_they_are_or_as_json(llm):
    (first,) = llm.chat("Hi", greedy(200), **FORCED)
    answer = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "sleet"}
    prompts = [
        llm.chat([*HI, {"role": "assistant", "tool_calls": calls}, answer], greedy(1), tools=[TOOL])
        for calls in (
            first.tool_calls,
            json.loads(json.dumps(asdict(first.choices[0])))["tool_calls"],
        )
    ]
    text = llm.detokenize(prompts[0][0].prompt_token_ids)
    assert json.dumps(first.tool_calls[0].arguments) in text and "sleet" in text
    assert prompts[0][0].prompt_token_ids == prompts[1][0].prompt_token_ids
    counted = llm.tokenize([*HI, {"role": "assistant", "tool_calls": first.tool_calls}, answer])
    assert json.dumps(first.tool_calls[0].arguments) in llm.detokenize(counted)


def test_variables_reach_the_template_of_a_stream(llm, caplog):
    list(llm.stream(HI, greedy(1), mood="calm"))
    assert "never reads 'mood'" in caplog.text


# No grammar can say that two letters are the same.
TWICE = {"type": "string", "pattern": r"^([ab])-\1$", "minLength": 3, "maxLength": 3}
WORD = {"type": "object", "properties": {"w": TWICE}, "required": ["w"]}


def test_an_answer_that_breaks_its_schema_is_an_error_and_harms_no_other(llm):
    params = [SamplingParams(json_schema=WORD, seed=seed, temperature=9) for seed in range(12)]
    results = llm.generate(["a"] * 12, params)
    for result in results:
        first, second = json.loads(result.text)["w"].split("-")
        assert result.finish_reason == ("stop" if first == second else "error")
        assert result.error is None if first == second else "$.w" in result.error
    failed = next(result.index for result in results if result.error)
    deltas = []
    with pytest.raises(RequestError, match=r"does not meet its schema.*pattern"):
        deltas.extend(llm.stream("a", params[failed]))
    assert deltas and not any(delta.finish_reason for delta in deltas)
    assert any(not result.error for result in results)


def test_a_call_that_breaks_its_schema_never_reaches_the_caller(llm):
    forced = {"tools": [{"name": "f", "parameters": WORD}], "tool_choice": "f"}
    params = [SamplingParams(seed=seed, temperature=9) for seed in range(12)]
    results = llm.chat(["Hi"] * 12, params, **forced)
    assert {bool(result.error) for result in results} == {True, False}
    assert all(bool(result.error) != bool(result.tool_calls) for result in results)
    deltas = []
    with pytest.raises(RequestError, match="the call to 'f'"):
        deltas.extend(llm.stream(HI, params[next(r.index for r in results if r.error)], **forced))
    assert not any(delta.tool_calls for delta in deltas)


def test_only_a_limit_may_cut_an_answer_short(llm):
    schema = {"const": "a;b"}
    cut, stopped, whole = llm.generate(
        ["a"] * 3,
        [
            greedy(2, json_schema=schema),
            greedy(9, json_schema=schema, stop=";"),
            greedy(
                9, json_schema=schema, include_stop_str_in_output=True, skip_special_tokens=False
            ),
        ],
    )
    assert (cut.finish_reason, whole.finish_reason) == ("length", "stop")
    assert "not JSON" in stopped.error


def test_a_slow_validation_holds_up_nobody_else(llm, monkeypatch):
    began, go = threading.Event(), threading.Event()
    monkeypatch.setattr(reply_form, "violation", lambda *_: began.set() or (go.wait(60) and None))
    slow = threading.Thread(target=llm.generate, args=("a", greedy(9, json_schema={"const": 1})))
    slow.start()
    assert began.wait(60) and llm.generate("b", greedy(3))[0].token_ids and slow.is_alive()
    go.set()
    slow.join()


@pytest.mark.parametrize("pattern", [r"^[\w\W]*$", r"^[\s\S]+$", r"^[\d\D]+$", r"^(\w|\W|٣)+$"])
def test_a_class_and_its_opposite_match_anything(llm, pattern):
    text = "I ❤️ नमस्ते ٣\ufeff"
    schema = {"type": "string", "pattern": pattern, "enum": [text]}
    (result,) = llm.generate("a", SamplingParams(json_schema=schema))
    assert json.loads(result.text) == text and not result.error


def test_a_set_has_no_item_twice(llm):
    items = {"type": "string", "pattern": "^[ab]$"}
    schema = {"type": "array", "items": items, "uniqueItems": True, "maxItems": 9}
    params = [SamplingParams(json_schema=schema, seed=seed, temperature=9) for seed in range(12)]
    results = llm.generate(["a"] * 12, params)
    assert all(sorted(json.loads(r.text)) == sorted({*json.loads(r.text)}) for r in results)
    assert any(llm.detokenize(r.token_ids).count('"') > 4 for r in results)
    assert not any(result.error for result in results)
