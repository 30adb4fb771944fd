"""Responses and Messages, through their SDKs and in the shapes that coding agents send."""

import asyncio
import json
import re
from functools import partial

import anthropic
import openai
import pydantic
import pytest
from checkpoints import GRANITE_1B, edited
from dialects import checkpoint
from openai.types.responses import ResponseFailedEvent, ResponseItemList, ResponseStreamEvent
from servers import HI, H, M, R, serving

from chairlift.protocol.encoding import Encoded
from chairlift.protocol.history import MAX_STORED, MAX_STORED_BYTES, History, LocalStore

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city."}
FUNCTION = {"type": "function", **WEATHER, "parameters": CITY}
TOOL = {**WEATHER, "input_schema": CITY}
QUESTION = "What is the weather in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]
# A model with random weights thinks a little, and says what it is made to.
SCRIPT = {"thinking_token_budget": 5, "temperature": 0}
SAYS_SLEET = SCRIPT | {"guided_choice": ["Sleet today."]}


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    folder = checkpoint(tiny, tmp_path_factory.mktemp("thinker"), "qwen", "plain")
    folder = edited(folder, folder, max_position_embeddings=8192)
    with serving(folder, "--named-key", "ann=a", "--named-key", "bob=b", key="a") as server:
        yield server
        assert "Traceback" not in server.log and "unforeseen" not in server.log


def claude(server, key=None):
    return anthropic.Anthropic(base_url=server.url, api_key=key or server.key, max_retries=0)


def prompt_size(server, messages, **body):
    return server.post("/tokenize", messages=messages, **body)["count"]


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if isinstance(value, dict):
        return {key: without_ids(v) for key, v in value.items() if key not in ("id", "call_id")}
    return value


@pytest.mark.parametrize("model", ["server", "thinker"])
def test_the_three_apis_say_the_same(request, model):
    server = request.getfixturevalue(model)
    turns = [*HI, {"role": "assistant", "content": "Hello."}, *ASKED]
    common = {"model": "m", "extra_body": SCRIPT}
    chat = common | {"messages": [{"role": "system", "content": "Be brief."}, *turns]}
    chat |= {
        "max_tokens": 20,
        "tools": [{"type": "function", "function": WEATHER | {"parameters": CITY}}],
    }
    response = common | {"instructions": "Be brief.", "input": turns, "max_output_tokens": 20}
    response |= {"tools": [FUNCTION | {"strict": False}]}
    message = common | {"system": "Be brief.", "messages": turns, "max_tokens": 20, "tools": [TOOL]}

    first = server.sdk.chat.completions.create(**chat)
    chunks = server.sdk.chat.completions.create(**chat, stream=True)
    second = server.sdk.responses.create(**response)
    events = server.sdk.responses.create(**response, stream=True)
    third = claude(server).messages.create(**message)
    with claude(server).messages.stream(**message) as stream:
        texts = [
            "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
            second.output_text,
            "".join(e.delta for e in events if e.type == "response.output_text.delta"),
            third.content[-1].text,
            "".join(stream.text_stream),
        ]
    assert texts[0] and texts == [first.choices[0].message.content] * 5
    del message["max_tokens"], message["extra_body"]
    assert {
        second.usage.input_tokens,
        third.usage.input_tokens + third.usage.cache_read_input_tokens,
        claude(server).messages.count_tokens(**message).input_tokens,
    } == {first.usage.prompt_tokens}
    assert third.usage.cache_read_input_tokens > 0


def test_a_round_of_responses_with_the_stream_helper(thinker):
    ask = {"model": "m", "input": QUESTION, "tools": [FUNCTION], "extra_body": SCRIPT}
    ask["tool_choice"] = {"type": "function", "name": "weather"}
    whole = thinker.sdk.responses.create(**ask)
    thought, call = whole.output
    assert thought.content[0].text and whole.usage.output_tokens_details.reasoning_tokens
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    with thinker.sdk.responses.stream(**ask) as stream:
        streamed = stream.get_final_response()
    assert streamed.output[0].content == thought.content
    assert streamed.output[1].arguments == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sleet"}
    ways = [
        {"input": [*ASKED, thought, call, result]},
        {"input": [*ASKED, {"id": thought.id}, {"type": "item_reference", "id": call.id}, result]},
        {"input": [result], "previous_response_id": whole.id},
    ]
    function = {"name": "weather", "arguments": call.arguments}
    turn = {"role": "assistant", "reasoning": thought.content[0].text}
    turn["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
    chat = [*ASKED, turn, {"role": "tool", "tool_call_id": "1", "content": "sleet"}]
    for way in ways:
        reply = thinker.sdk.responses.create(model="m", extra_body=SAYS_SLEET, **way)
        assert (reply.output_text, reply.status) == ("Sleet today.", "completed")
        assert reply.usage.input_tokens == prompt_size(thinker, chat)


@pytest.mark.parametrize(
    "body",
    [
        SAYS_SLEET,
        SAYS_SLEET | {"max_output_tokens": 20},
        SCRIPT | {"tools": [FUNCTION], "tool_choice": "required", "parallel_tool_calls": False},
    ],
    ids=["text", "cut", "call"],
)
def test_response_events_have_the_sdks_types_and_add_up(thinker, body):
    events = thinker.named_events(R, input="Hi", **body)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    whole, last = thinker.post(R, input="Hi", **body), events[-1]
    assert last["type"] == f"response.{whole['status']}"
    assert (whole["status"] == "incomplete") == ("max_output_tokens" in body)
    assert without_ids(last["response"]["output"]) == without_ids(whole["output"])
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == last["response"]["output"] and len(done) == 2
    for item in done:
        deltas = (e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"])
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_stored_responses_are_kept_apart(thinker):
    def follow(client, earlier):
        ask = {"model": "m", "input": "And?", "max_output_tokens": 1}
        return client.responses.create(previous_response_id=earlier["id"], **ask)

    kept, unkept = (
        thinker.post(R, input="Hi", max_output_tokens=1, store=s) for s in (True, False)
    )
    assert follow(thinker.sdk, kept).previous_response_id == kept["id"]
    for client, earlier in ((thinker.sdk.with_options(api_key="b"), kept), (thinker.sdk, unkept)):
        with pytest.raises(openai.BadRequestError, match="not stored for this key"):
            follow(client, earlier)


def test_a_stored_response_is_read_and_deleted_by_its_key_alone(thinker):
    ann, bob = thinker.sdk.responses, thinker.sdk.with_options(api_key="b").responses
    ask = {"model": "m", "input": "Hi", "tools": [FUNCTION], "extra_body": SAYS_SLEET}
    whole, unkept = ann.create(**ask), ann.create(**ask, store=False)
    streamed = list(ann.create(**ask, stream=True))[-1].response
    for action in (bob.retrieve, bob.delete, bob.input_items.list):
        with pytest.raises(openai.NotFoundError, match="not stored for this key"):
            action(whole.id)
    with pytest.raises(openai.BadRequestError, match="not stored for this key"):
        bob.input_tokens.count(model="m", previous_response_id=whole.id)
    assert (ann.retrieve(whole.id), ann.retrieve(streamed.id)) == (whole, streamed)
    with pytest.raises(openai.BadRequestError, match="streamed again"):
        ann.retrieve(whole.id, stream=True)

    ann.delete(whole.id)
    for action in (ann.retrieve, ann.delete):
        for gone in (whole, unkept):
            with pytest.raises(openai.NotFoundError):
                action(gone.id)
    with pytest.raises(openai.BadRequestError, match="not stored"):
        ann.create(**ask, previous_response_id=whole.id)


def test_the_input_of_a_response_is_counted_and_listed(thinker):
    responses = thinker.sdk.responses
    first = responses.create(model="m", input="Hi", extra_body=SAYS_SLEET)
    said = [{"role": role, "content": "A", "id": "same"} for role in ("user", "assistant", "user")]
    ask = {"model": "m", "input": said, "previous_response_id": first.id, "tools": [FUNCTION]}
    second = responses.create(**ask, max_output_tokens=1)
    assert responses.input_tokens.count(**ask).input_tokens == second.usage.input_tokens

    items = list(responses.input_items.list(second.id, limit=2, order="asc"))
    thought = first.output[0].content[0].text
    assert [item.content[0].text for item in items] == ["Hi", thought, "Sleet today.", *"AAA"]
    page = thinker.http.get(f"{R}/{second.id}/input_items").json()
    assert ResponseItemList.model_validate(page).data[::-1] == items
    again = [{"type": "item_reference", "id": items[0].id}]
    assert (
        responses.input_tokens.count(model="m", input=again).input_tokens
        == first.usage.input_tokens
    )
    with pytest.raises(openai.BadRequestError, match="limit"):
        responses.input_items.list(second.id, limit=0)


def test_the_store_is_bounded_for_each_owner():
    kept = LocalStore()
    kept.put("bob", "his", "text")
    for number in range(MAX_STORED + 1):
        kept.put("ann", str(number), "text")
        kept.get("ann", "0")
    assert [kept.get("ann", name) for name in "012"] == ["text", None, "text"]
    kept.put("ann", "large", "x" * MAX_STORED_BYTES)
    assert [bool(kept.get("ann", name)) for name in ("0", "large")] == [False, True]
    assert kept.get("bob", "his") == "text"


def test_references_give_no_more_than_a_body_could():
    history = History(LocalStore(), "ann")
    history.save(
        {"id": "resp_1", "output": [{"id": "msg_1_0", "text": "x" * (2**20 - 100)}]}, Encoded.of([])
    )
    assert all(history.item("msg_1_0") for _ in range(8))
    with pytest.raises(ValueError, match="8 MiB"):
        history.item("msg_1_0")


def test_a_round_of_messages_with_the_stream_helper(thinker):
    client = claude(thinker)
    ask = {"model": "m", "max_tokens": 32000, "tools": [TOOL], "extra_body": {"temperature": 0}}
    ask |= {"thinking": {"type": "enabled", "budget_tokens": 5}, "messages": ASKED}
    forced = {"type": "any", "disable_parallel_tool_use": True}
    whole = client.messages.create(**ask, tool_choice=forced, timeout=60)
    with client.messages.stream(**ask, tool_choice=forced) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, call = message.content
        assert thought.thinking == whole.content[0].thinking != ""
        assert (message.stop_reason, call.name, call.input) == (
            "tool_use",
            "weather",
            {"city": "Oslo"},
        )

    ask["thinking"] |= {"display": "omitted"}
    with client.messages.stream(**ask, tool_choice=forced) as stream:
        hidden = stream.get_final_message()
    assert hidden.content[0].thinking == ""

    def size(message):
        result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "sleet"}
        turns = [{"role": "assistant", "content": message.content}]
        turns.append({"role": "user", "content": [result]})
        return client.messages.count_tokens(model="m", messages=ASKED + turns).input_tokens

    unreasoned = whole.model_copy(update={"content": whole.content[1:]})
    assert size(hidden) == size(whole) > size(unreasoned)


@pytest.mark.parametrize(
    ("body", "text", "reason", "stop"),
    [
        ({}, "Sleet today.", "end_turn", None),
        ({"stop_sequences": ["never", " to"]}, "Sleet", "stop_sequence", " to"),
        ({"max_tokens": 3}, "Sle", "max_tokens", None),
    ],
)
def test_message_events_have_the_sdks_types(thinker, body, text, reason, stop):
    body = {"messages": HI, "max_tokens": 99, "thinking": {"type": "disabled"}} | SAYS_SLEET | body
    whole, events = thinker.post(M, **body), thinker.named_events(M, **body)
    anthropic.types.Message.model_validate(whole)
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    assert whole["content"] == [{"type": "text", "text": text}]
    ending = {"stop_reason": reason, "stop_sequence": stop}
    assert events[-2]["delta"] == ending and whole == whole | ending
    assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")


def test_a_last_assistant_message_is_continued(server):
    begun = [
        {"role": "user", "content": "Count to five."},
        {"role": "assistant", "content": "1, 2,"},
    ]
    reply = server.post(M, messages=begun, max_tokens=2, temperature=0)
    assert reply["content"][0]["text"] == " 3"


def test_schemas_through_both_parse_helpers(server):
    class Verdict(pydantic.BaseModel):
        ok: bool

    ask = {"model": "m", "input": "Is snow cold?", "text_format": Verdict}
    assert isinstance(server.sdk.responses.parse(**ask).output_parsed, Verdict)
    ask = {"model": "m", "messages": HI, "max_tokens": 30, "output_format": Verdict}
    assert isinstance(claude(server).messages.parse(**ask).parsed_output, Verdict)


@pytest.mark.parametrize("as_call", [False, True], ids=["answer", "call"])
def test_an_answer_that_breaks_its_schema_is_an_error_to_each_sdk(thinker, as_call):
    unlike = {"type": "string", "pattern": r"^(.)(?!\1).$", "minLength": 2, "maxLength": 2}
    schema = {"type": "object", "properties": {"x": unlike}, "required": ["x"]}
    schema["additionalProperties"] = False
    script = {
        "thinking_token_budget": 0,
        "temperature": 0,
        "logit_bias": {ord("a") - ord("!"): 100},
    }
    chat, response, message = {}, {}, {}
    if as_call:
        function = {"name": "f", "parameters": schema}
        chat["tools"] = [{"type": "function", "function": function}]
        response["tools"] = [{"type": "function", **function}]
        chat["tool_choice"] = {"type": "function", "function": {"name": "f"}}
        response["tool_choice"] = {"type": "function", "name": "f"}
        message["tools"] = [{"name": "f", "input_schema": schema}]
        message["tool_choice"] = {"type": "tool", "name": "f"}
    else:
        named = {"name": "s", "schema": schema}
        chat["response_format"] = {"type": "json_schema", "json_schema": named}
        response["text"] = {"format": {"type": "json_schema", **named}}
        message["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    common, rule = {"model": "m", "extra_body": script}, "'aa' breaks pattern"
    chat = partial(thinker.sdk.chat.completions.create, messages=HI, **chat, **common)
    response = partial(thinker.sdk.responses.create, input="Hi", **response, **common)
    message = partial(
        claude(thinker).messages.create, messages=HI, max_tokens=200, **message, **common
    )

    for create in (chat, response, message):
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=rule):
            create()
    seen = []
    for create in (chat, message):
        with pytest.raises((openai.APIError, anthropic.APIStatusError), match=rule):
            seen.extend(event.to_json(indent=None) for event in create(stream=True))
    *events, last = response(stream=True)
    failed = ResponseFailedEvent.model_validate(last.to_dict()).response
    assert failed.status == "failed" and rule in failed.error.message
    seen += [event.to_json(indent=None) for event in events if "response" not in event.to_dict()]
    assert seen and not re.search(
        '"stop"|end_turn|tool_calls|tool_use|function_call', "".join(seen)
    )
    with pytest.raises(openai.NotFoundError):
        thinker.sdk.responses.retrieve(failed.id)


def test_the_context_ends_in_each_apis_words(thinker):
    long = [{"role": "user", "content": "a" * 9000}]
    size = thinker.post(f"{M}/count_tokens", messages=long)["input_tokens"]
    error = thinker.post(M, 400, messages=long, max_tokens=1, stream=True)["error"]
    assert error["message"] == f"prompt is too long: {size} tokens > 8191 maximum"
    assert (
        thinker.post(R, 400, input=long, stream=True)["error"]["code"] == "context_length_exceeded"
    )
    full = [{"role": "user", "content": "a" * (9000 + 8190 - size)}]
    reply = thinker.post(M, messages=full, max_tokens=9, ignore_eos=True)
    assert reply["stop_reason"] == "model_context_window_exceeded"


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def test_requests_like_codexs(thinker):
    patch = {"type": "custom", "name": "apply_patch", "description": "Edits files."}
    patch["format"] = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    group = {"type": "namespace", "name": "mcp", "description": "More.", "tools": [FUNCTION]}
    said = [
        ("developer", "Rules. " * 90),
        ("developer", "More."),
        ("user", "<env/>"),
        ("user", "Go"),
    ]
    items = [{"type": "message", "role": r, "content": parts("input_text", t)} for r, t in said]
    body = SCRIPT | {
        "tools": [patch, group, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
        "prompt_cache_key": "k",
        "client_metadata": {"a": "b"},
    }
    named = {"type": "function", "name": "weather", "namespace": "mcp"}
    first = thinker.named_events(R, input=items, tool_choice=named, **body)[-1]["response"]
    call = first["output"][-1]
    assert call == call | {"type": "function_call", "name": "weather", "namespace": "mcp"}

    picture = [*parts("input_text", "sleet"), {"type": "input_image", "image_url": "x"}]
    items += [
        *first["output"],
        {"type": "function_call_output", "call_id": call["call_id"], "output": picture},
    ]
    items.append({"role": "developer", "content": "Mind the budget."})
    second = thinker.post(R, input=items, max_output_tokens=1, **body)
    cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached > 0.9 * first["usage"]["input_tokens"]

    written = "<tool_call>\n<function=apply_patch>\n<parameter=input>\n+a\n</parameter>\n</function>\n</tool_call>"
    script = {"guided_choice": [f"Now.\n{written}"], "logit_bias": {ord("N") - ord("!"): 100}}
    events = thinker.named_events(R, input=items, **body, **script)
    *_, text, call = events[-1]["response"]["output"]
    assert text["content"][0]["text"] == "Now."
    assert call == call | {"type": "custom_tool_call", "name": "apply_patch", "input": "+a"}
    assert [e["input"] for e in events if e["type"].endswith("call_input.done")] == ["+a"]
    items += [
        text,
        call,
        {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "ok"},
    ]
    thinker.post(R, input=items, max_output_tokens=1, **body)


def test_requests_like_claude_codes(thinker):
    def ask(messages, billing, **more):
        system = parts("text", f"x-anthropic-billing-header: {billing}", "Rules. " * 90)
        system[1]["cache_control"] = {"type": "ephemeral"}
        search = {"name": "ToolSearch", "input_schema": {"type": "object", "properties": {}}}
        body = SCRIPT | {
            "max_tokens": 128000,
            "system": system,
            "tools": [search, TOOL | {"defer_loading": True}, {"type": "web_search_20250305"}],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": []},
            "metadata": {"user_id": "u"},
        }
        return thinker.post(f"{M}?beta=true", messages=messages, **body | more)

    turns = [{"role": "user", "content": parts("text", "<env/>", QUESTION)}]
    turns.append({"role": "system", "content": "A reminder."})
    first = ask(turns, "a", tool_choice={"type": "tool", "name": "ToolSearch"})
    found = [{"type": "tool_reference", "tool_name": "weather"}, {"type": "image", "source": {}}]
    result = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": found}
    turns.append({"role": "assistant", "content": first["content"]})
    turns.append({"role": "user", "content": [*parts("text", "Go on."), result]})
    written = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    script = {"guided_choice": [f"Now.\n{written}"], "logit_bias": {ord("N") - ord("!"): 100}}
    second = ask(turns, "b", **script)
    assert second["content"][-1]["name"] == "weather"
    assert second["usage"]["cache_read_input_tokens"] > 0.9 * first["usage"]["input_tokens"]
    assert ask(turns[:2], "c", **script)["stop_reason"] == "end_turn"  # it is not loaded yet


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (R, {"input": []}, "input"),
        (R, {"input": [3]}, "input[0]"),
        (R, {"input": [{"role": "robot", "content": "a"}]}, "role"),
        (R, {"input": [{"type": "function_call", "name": "f"}]}, "call_id"),
        (R, {"input": [{"type": "compaction"}]}, "compaction"),
        (R, {"input": [{"type": "item_reference", "id": "msg_0_0"}]}, "msg_0_0"),
        (R, {"input": user({"type": "input_image"})}, "input_image"),
        (R, {"input": user({"type": "input_text", "text": "\ud83d"})}, "input[0].content[0].text"),
        (R, {"background": True}, "background"),
        (R, {"truncation": "auto"}, "truncation"),
        (R, {"n": 2}, "n:"),
        (R, {"tools": [{"type": "function", "function": WEATHER}]}, "tools[0]"),
        (R, {"tools": [FUNCTION] * 2}, "two tools"),
        (
            R,
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "web_search",
        ),
        (R, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (R, {"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        (M, {"max_tokens": None}, "max_tokens"),
        (M, {"messages": user({"type": "document"})}, "document"),
        (M, {"messages": user({"type": "tool_result"})}, "messages[0].content"),
        (M, {"messages": [{"role": "user"}]}, "messages[0]"),
        (M, {"messages": user()}, "no content"),
        (M, {"system": 3}, "system"),
        (M, {"tools": [{"name": "f"}]}, "input_schema"),
        (M, {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "f"}}, "'f'"),
        (M, {"mcp_servers": [{}]}, "mcp_servers"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_its_cause(thinker, path, body, named):
    plain = {"input": "Hi"} if path == R else {"messages": HI, "max_tokens": 1}
    response = thinker.http.post(path, content=json.dumps(plain | body))
    assert response.status_code == 400 and named in response.json()["error"]["message"]
    assert response.json().get("type") == ("error" if path == M else None)


@pytest.mark.parametrize("arguments", [None, "", '{"city": "Os', {"a": 1}, '{"a": "\\ud83d"}'])
def test_a_spoilt_call_is_the_same_history_in_every_api(thinker, arguments):
    function = {"name": "weather", "arguments": arguments}
    called = {"role": "assistant", "content": None}
    chat = [called | {"tool_calls": [{"id": "c", "function": function}]}, {"role": "tool"}]
    items = [
        called,
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": None},
    ]
    use = {"type": "tool_use", "id": "c", "name": "weather", "input": arguments}
    blocks = [called | {"content": [use]}, *user({"type": "tool_result", "tool_use_id": "c"})]
    count = thinker.post("/tokenize", messages=HI + chat)["count"]
    assert thinker.post(f"{M}/count_tokens", messages=HI + blocks)["input_tokens"] == count
    assert thinker.post(R, input=HI + items, max_output_tokens=1)["usage"]["input_tokens"] == count


def test_a_number_that_could_not_be_sent_back_is_refused(thinker):
    response = thinker.http.post(R, content='{"input": "Hi", "metadata": {"a": 1e999}}')
    assert response.status_code == 400 and "metadata.a" in response.text


def test_a_chain_of_responses_cannot_grow_without_end(thinker):
    body = {
        "input": [{"role": "user", "content": "a", "more": [0] * 2**16}],
        "max_output_tokens": 1,
    }
    first = thinker.post(R, **body)
    assert (
        "131,072"
        in thinker.post(R, 400, previous_response_id=first["id"], **body)["error"]["message"]
    )


def test_anthropics_errors_and_both_ways_to_send_a_key(thinker):
    ask = {"model": "m", "messages": HI, "max_tokens": 1}
    with pytest.raises(anthropic.AuthenticationError) as refused:
        claude(thinker, "wrong").messages.create(**ask)
    assert (
        refused.value.body["error"]["type"] == "authentication_error" and refused.value.request_id
    )
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude(thinker).messages.create(**ask | {"model": "claude"})
    assert claude(thinker, "wrong").with_options(auth_token="b").messages.create(**ask).content
    for path in (H, R, M, f"{M}/count_tokens"):
        assert thinker.http.post(path, json=ask, headers={"Authorization": ""}).status_code == 401


def run_agent(server, streamed, **settings):
    """The cities that its tool was asked about, and its answer."""
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "It is sleeting."

    async def run():
        async with openai.AsyncOpenAI(**server.sdk_options) as client:
            agent = agents.Agent(
                name="forecaster",
                model=agents.OpenAIResponsesModel("m", client),
                tools=[weather],
                model_settings=agents.ModelSettings(temperature=0, **settings),
            )
            if not streamed:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    answer = asyncio.run(run()).final_output
    return asked, answer


@pytest.mark.slow
def test_a_tool_round_with_each_sdk_on_a_real_model():
    with serving(GRANITE_1B, "--weights", "int8") as server:
        ask = {"model": "m", "tools": [FUNCTION], "temperature": 0}
        with server.sdk.responses.stream(input=QUESTION, **ask) as stream:
            first = stream.get_final_response()
        call = first.output[-1]
        assert json.loads(call.arguments) == {"city": "Oslo"}
        result = {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": "It is sleeting.",
        }
        second = server.sdk.responses.create(input=[result], previous_response_id=first.id, **ask)
        assert "sleet" in second.output_text

        ask = {"model": "m", "tools": [TOOL], "max_tokens": 99, "extra_body": {"temperature": 0}}
        with claude(server).messages.stream(messages=ASKED, **ask) as stream:
            first = stream.get_final_message()
        call = first.content[-1]
        assert call.input == {"city": "Oslo"}
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is sleeting."}
        turns = [*ASKED, {"role": "assistant", "content": first.content}, *user(result)]
        assert (
            claude(server).messages.create(messages=turns, **ask).content[0].text
            == second.output_text
        )

        for streamed in (False, True):
            cities, answer = run_agent(server, streamed)
            assert cities == ["Oslo"] and "sleet" in answer
