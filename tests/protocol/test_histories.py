"""Every item, block, part and tool that the SDKs know is used, passed over, or refused by name.

A newer SDK with a type that the tables here lack fails a test, so that someone decides on it.
"""

import json
from base64 import b64encode

import pytest
from anthropic import types as claude
from anthropic.types import beta
from apis import Api
from dialects import FAMILIES, Player, checkpoint
from helpers import case
from openai.types import chat, responses
from scripts import inputs_for, scripted
from sdk_types import by_type, marked
from servers import HI, H, M, R

from chairlift.errors import RequestError
from chairlift.protocol.encoding import Encoded

PASSED_OVER, REFUSED = object(), object()
# Any other decision is the fields whose text has to reach the model.
ITEMS = {
    "additional_tools": "",
    "apply_patch_call": "path diff",
    "apply_patch_call_output": "output",
    "clock_call": "",
    "clock_call_output": "output",
    "code_interpreter_call": "code logs",
    "compaction": REFUSED,
    "compaction_trigger": PASSED_OVER,
    "computer_call": "text keys",
    "computer_call_output": "",
    "configuration_update": "",
    "current_time_reminder": "current_time",
    "custom_tool_call": "name namespace input",
    "custom_tool_call_output": "output text",
    "file_search_call": "queries filename text",
    "function_call": "name namespace arguments",
    "function_call_output": "output text",
    "image_generation_call": "revised_prompt",
    "item_reference": REFUSED,  # unless it is stored
    "local_shell_call": "command",
    "local_shell_call_output": "output",
    "mcp_approval_request": "server_label name arguments",
    "mcp_approval_response": "reason",
    "mcp_call": "server_label name arguments output message",
    "mcp_list_tools": PASSED_OVER,
    "message": "content text refusal",
    "program": "code",
    "program_output": "result",
    "reasoning": "",  # templates drop that of an earlier turn
    "reasoning_deadline": PASSED_OVER,
    "shell_call": "commands",
    "shell_call_output": "stdout stderr",
    "tool_search_call": "",
    "tool_search_output": "",
    "video_metadata_call": "video_id",
    "video_metadata_call_output": "output",
    "video_read_call": "video_id",
    "video_read_call_output": "output",
    "web_search_call": "query queries pattern title snippet caption",
}
BLOCKS = {
    "advisor_tool_result": "text",
    "bash_code_execution_tool_result": "stdout stderr",
    "code_execution_tool_result": "stdout stderr",
    "compaction": "content",
    "container_upload": "",
    "document": "text content",
    "fallback": PASSED_OVER,
    "image": "",
    "mcp_tool_listing": PASSED_OVER,
    "mcp_tool_result": "content text",
    "mcp_tool_use": "server_name name",
    "redacted_thinking": PASSED_OVER,
    "search_result": "source title text",
    "server_tool_use": "",
    "text": "text",
    "text_editor_code_execution_tool_result": "content lines error_message",
    "thinking": "",
    "tool_addition": "",
    "tool_removal": "",
    "tool_result": "content text tool_name",
    "tool_search_tool_result": "tool_name error_message",
    "tool_use": "name",
    "web_fetch_tool_result": "content text",
    "web_search_tool_result": "title url",
}
ROLES = {
    "assistant": "content text name arguments input",
    "developer": "content text",
    "function": "content",
    "system": "content text",
    "tool": "content text",
    "user": "content text",
}
# The tools that a client runs, which are offered, and those that are left out.
TOOLS = {
    R: (
        "apply_patch custom function local_shell namespace shell tool_search",
        "clock code_interpreter computer computer_use_preview file_search image_generation mcp "
        "programmatic_tool_calling video_read web_search web_search_preview",
    ),
    M: (
        "bash custom memory text_editor",
        "advisor browser_toolset code_execution computer computer_toolset mcp_toolset wait "
        "tool_search_tool_bm25 tool_search_tool_regex web_fetch web_search",
    ),
    H: ("custom function", ""),
}

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "description": "Of a city.", "parameters": CITY}
CLOCK = {"type": "function", "name": "time", "description": "The hour.", "parameters": CITY}
PICTURES = {
    H: {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}},
    R: {"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo="},
    M: {"type": "image", "source": {"type": "base64", "data": "iVBORw0KGgo="}},
}
NOTE = "[image left out: this model reads only text]"


class Client:
    """The three chat APIs with no engine."""

    def __init__(self, folder):
        model = Player(folder).model
        self.api, self.tokenizer = Api({inputs_for(model, 2**15): ()}), model.tokenizer

    def open(self, path, history, **body):
        body |= {"input": history} if path == R else {"messages": history}
        return self.api.open(path, {"max_tokens": 999} | body)

    def prompt(self, path, history, **body):
        return self.tokenizer.decode(self.open(path, history, **body).requests[0].tokens)

    def say(self, text, path, history, **body):
        """The whole reply of a model that writes `text`, and the chunks of its stream."""
        exchange = self.open(path, history, stream=True, **body)
        tokens = self.tokenizer.encode(f"{text}<|im_end|>")
        outputs = scripted(exchange.requests[0], self.tokenizer, tokens)
        frames = [*exchange.opening(), *exchange.frames(outputs, small=True)]
        chunks = [json.loads(frame.partition("data: ")[2]) for frame in frames]
        return json.loads("".join(exchange.reply_text())), chunks


@pytest.fixture(scope="module")
def clients(tiny, tmp_path_factory):
    folders = {f: checkpoint(tiny, tmp_path_factory.mktemp(f), f, "added") for f in FAMILIES}
    return {name: Client(folder) for name, folder in (folders | {"plain": tiny}).items()}


@pytest.fixture(scope="module")
def qwen(clients):
    return clients["qwen"]


@pytest.fixture(params=["plain", *(case(name, quick=name == "qwen") for name in FAMILIES)])
def client(clients, request):
    return clients[request.param]


def user(*parts):
    return {"role": "user", "content": [as_part(part) for part in parts]}


def assistant(*parts):
    return {"role": "assistant", "content": [as_part(part) for part in parts]}


def as_part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else part


def written(name, **arguments):
    """A call, as Qwen writes it after its reasoning."""
    values = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}
    inner = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in values.items())
    return f"Hm.\n</think>\n\n<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def check(client, path, decisions, samples, place):
    """`place` gives a history with a sample in an earlier turn, and the history without it."""
    assert samples.keys() == decisions.keys()
    for kind, decision in decisions.items():
        for sample in samples[kind]:
            history, without = place(kind, sample)
            if decision is REFUSED:
                with pytest.raises(RequestError, match=f"{kind}|{marked('id')}"):
                    client.prompt(path, history)
            elif decision is PASSED_OVER:
                assert client.prompt(path, history) == client.prompt(path, without), sample
            else:
                prompt, sent = client.prompt(path, history), json.dumps(sample)
                texts = [text for text in map(marked, decision.split()) if text in sent]
                assert [text for text in texts if text not in prompt] == [], sample
                assert "Go on." in prompt and "my-encrypted" not in prompt


def test_every_item_of_responses(client):
    def place(kind, item):
        before, after = [*HI, assistant("Well.")], [assistant("So."), user("Go on.")]
        if kind.endswith(("_output", "_response")):
            identity = item.get("call_id") or item.get("approval_request_id") or item.get("id", "c")
            before.append({"type": "function_call", "call_id": identity, "name": "f"})
        return [*before, item, *after], before + after

    samples = by_type(responses.ResponseInputItemParam, "message")
    samples["item_reference"].append(
        samples["message"].pop(samples["message"].index({"id": marked("id")}))
    )
    check(client, R, ITEMS, samples, place)


def test_every_block_of_messages(client):
    def place(kind, block):
        use = {"type": "tool_use", "id": marked("tool_use_id"), "name": "f", "input": {}}
        said = ["Well.", use] if kind.endswith("tool_result") else ["Well."]
        after = [assistant("So."), user("Go on.")]
        if kind in ("tool_addition", "tool_removal"):
            turns = [assistant(*said), {"role": "system", "content": [block]}]
        elif kind in ("tool_result", "image", "document", "search_result", "container_upload"):
            turns = [assistant(*said), user(block)]
        else:
            turns = [assistant(*said, block)]
        return HI + turns + after, [*HI, assistant(*said), *after]

    check(client, M, BLOCKS, by_type(claude.ContentBlockParam | beta.BetaContentBlockParam), place)


def test_every_message_of_chat_completions(client):
    def place(role, message):
        called = assistant("Well.")
        if role == "tool":
            called["tool_calls"] = [{"id": marked("tool_call_id"), "function": {"name": "f"}}]
        if role == "function":
            called["function_call"] = {"name": "f", "arguments": "{}"}
        return [*HI, called, message, assistant("So."), user("Go on.")], None

    samples = by_type(chat.ChatCompletionMessageParam, key="role")
    for message in samples["assistant"]:  # it has calls of the old form or of the new
        message.pop("name", None)
        if "tool_calls" in message:
            del message["function_call"]
    old = {"name": marked("name"), "arguments": marked("arguments")}
    samples["assistant"].append({"role": "assistant", "function_call": old})
    check(client, H, ROLES, samples, place)


@pytest.mark.parametrize(
    ("path", "union"),
    [
        (R, responses.ToolParam),
        (M, claude.ToolUnionParam | beta.BetaToolUnionParam),
        (H, chat.ChatCompletionToolUnionParam),
    ],
    ids=[R, M, H],
)
def test_every_tool(qwen, path, union):
    plain, offered, left_out = qwen.prompt(path, HI), set(), set()
    for kind, tools in by_type(union, "custom").items():
        shown = [qwen.prompt(path, HI, tools=[tool]) != plain for tool in tools]
        (offered if any(shown) else left_out).add(kind.partition("_20")[0])
    assert (offered, left_out) == tuple(set(names.split()) for names in TOOLS[path])


def test_tools_that_come_as_an_item_can_be_called(client, qwen):
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    assert client.prompt(R, [added, *HI]) == client.prompt(R, HI, tools=[WEATHER])

    later = [*HI, assistant("Hello."), *HI, added]
    for history, tools in [([added, *HI], []), (later, []), (later, [CLOCK])]:
        assert "Of a city." in client.prompt(R, history, tools=tools)
        call = qwen.say(written("weather", city="Oslo"), R, history, tools=tools)[0]["output"][-1]
        assert (call["name"], call["arguments"]) == ("weather", '{"city": "Oslo"}')
    cached = client.prompt(R, HI, tools=[CLOCK]).rpartition("Hi")[0]
    assert client.prompt(R, later, tools=[CLOCK]).startswith(cached)


def test_a_model_searches_for_a_tool_and_calls_it(qwen):
    deferred = WEATHER | {"defer_loading": True}
    tools = [{"type": "tool_search", "execution": "client"}, deferred]
    assert "weather" not in qwen.prompt(R, HI, tools=tools)
    assert "weather" in qwen.prompt(R, HI, tools=[{"type": "tool_search"}, deferred])
    first, _ = qwen.say(written("tool_search", query="rain"), R, HI, tools=tools)
    search = responses.ResponseToolSearchCall.model_validate(first["output"][-1])
    assert (search.arguments, search.execution) == ({"query": "rain"}, "client")

    group = {"type": "namespace", "name": "met", "description": "Forecasts.", "tools": [deferred]}
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [group]}
    ask = {"tools": tools, "previous_response_id": first["id"]}
    prompt = qwen.prompt(R, [found], **ask)
    assert prompt.startswith(qwen.prompt(R, HI, tools=tools).rstrip()) and "Forecasts." in prompt
    call = qwen.say(written("met__weather"), R, [found], **ask)[0]["output"][-1]
    assert call == call | {"type": "function_call", "name": "weather", "namespace": "met"}


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("shell", {"commands": ["ls", "pwd"]}),
        ("local_shell", {"command": ["ls", "-l"]}),
        ("apply_patch", {"type": "create_file", "path": "a", "diff": "+b"}),
    ],
)
def test_a_built_in_tools_call_has_the_sdks_type_and_comes_back_as_written(qwen, kind, arguments):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": kind}]}
    reply, events = qwen.say(
        written(kind, **arguments), R, HI, tools=choice["tools"], tool_choice=choice
    )
    added = responses.ResponseOutputItemAddedEvent.model_validate(
        events[-2] | {"sequence_number": 0}
    )
    output = responses.Response.model_validate(reply).output
    assert (
        output[-1].type == added.item.type == f"{kind}_call"
        and events[-1]["item"] == reply["output"][-1]
    )
    result = {"type": f"{kind}_call_output", "call_id": output[-1].call_id, "output": "done"}
    call = {"type": "function_call", "call_id": result["call_id"], "name": kind}
    same = [*HI, call | {"arguments": json.dumps(arguments)}, result]
    sent = qwen.prompt(R, [*HI, output[-1].model_dump(), result])
    assert sorted(sent) == sorted(qwen.prompt(R, same))  # the SDK has its own order of fields


def test_a_custom_tool_in_chat_completions(qwen):
    grammar = {"syntax": "regex", "definition": "[0-9]+"}
    custom = {"name": "dial", "format": {"type": "grammar", "grammar": grammar}}
    tools = [{"type": "custom", "custom": custom}]
    same = {"type": "custom", "name": "dial", "format": {"type": "grammar", **grammar}}
    assert qwen.prompt(H, HI, tools=tools) == qwen.prompt(R, HI, tools=[same])
    choice = {"type": "custom", "custom": {"name": "dial"}}
    reply, _ = qwen.say(written("dial", input="12"), H, HI, tools=tools, tool_choice=choice)
    message = chat.ChatCompletion.model_validate(reply).choices[0].message
    assert message.tool_calls[0].custom.input == "12"
    sent = qwen.prompt(H, [*HI, message.model_dump(), {"role": "tool", "content": "ok"}])
    assert "<function=dial><parameter=input>\n12\n" in sent


def callable_names(client, path, history, **body):
    names = []
    for name in ("weather", "time"):
        reply, _ = client.say(written(name), path, history, **body)
        names += filter(None, [reply["output" if path == R else "content"][-1].get("name")])
    return names


@pytest.mark.parametrize("before", [[], [*HI, assistant("Hello.")]], ids=["early", "late"])
def test_tools_come_and_go(qwen, before):
    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    named = {"type": "function", "name": "weather"}
    time, weather = ({"name": name, "input_schema": CITY} for name in ("time", "weather"))
    gone = change("removal", type="tool_reference", name="weather")
    for path, changes, names in [
        (R, [update(add=[{"definition": CLOCK}])], ["weather", "time"]),
        (R, [update(replace=[{"definition": CLOCK}])], ["time"]),
        (R, [update(remove=[named])], []),
        (R, [update(replace=[]), update(add=[{"reference": named}])], ["weather"]),
        (M, [change("addition", type="tool_definition", definition=time), gone], ["time"]),
        (M, [gone, change("addition", type="tool_reference", name="weather")], ["weather"]),
    ]:
        tools = [WEATHER if path == R else weather]
        assert callable_names(qwen, path, before + HI + changes, tools=tools) == names


def test_settings_in_the_history_hold(qwen):
    schema = {"type": "json_schema", "name": "s", "schema": CITY}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    history = [update | {"text": {"format": schema}}, *HI]
    (job,) = qwen.open(R, history, reasoning={"effort": "high"}).requests
    assert (job.params.thinking_token_budget, job.params.json_schema) == (512, CITY)
    (job,) = qwen.open(M, [*HI, {"role": "system", "output_config": {"effort": "low"}}]).requests
    assert job.params.thinking_token_budget == 512

    once = [*HI, {"role": "system", "content": "Once.", "clear_at": "next_user_message"}]
    assert "Once." in qwen.prompt(M, once)
    assert "Once." not in qwen.prompt(M, [*once, assistant("Yes."), *HI])


def test_a_summary_stands_for_all_before_it(qwen):
    summary = {"type": "compaction", "content": "Ann likes snow."}
    prompt = qwen.prompt(M, [user("Old."), assistant("Older.", summary, "New."), *HI], system="S.")
    assert "Old" not in prompt and all(text in prompt for text in ("S.", "likes snow", "New."))
    failed = summary | {"content": None}
    assert "Old." in qwen.prompt(M, [user("Old."), assistant(failed, "New."), *HI])


def encoded(content, kind=None):
    return (f"data:{kind};base64," if kind else "") + b64encode(content).decode()


WRAPPED = [
    {"type": "document", "source": {"type": "text", "data": "Öl"}, "title": "T"},
    {"type": "document", "source": {"type": "content", "content": [as_part("Öl")]}, "title": "T"},
    {
        "type": "document",
        "source": {"type": "base64", "data": encoded("Öl".encode())},
        "title": "T",
    },
    {"type": "search_result", "content": [as_part("Öl")], "title": "T"},
    {"type": "input_file", "file_data": encoded("Öl".encode(), "text/plain"), "filename": "T"},
    {"type": "input_file", "file_data": "data:text/csv,%C3%96l", "filename": "T"},
    {"type": "file", "file": {"file_data": encoded("Öl".encode("utf-8-sig")), "filename": "T"}},
    {"type": "input_file", "file_data": encoded("Öl".encode("utf-16")), "filename": "T"},
]


def test_an_attached_file_is_read_in_the_encoding_that_it_has(qwen):
    for text, encoding in [("Café crème; 5 €", "cp1252"), ("Привет, как ваши дела?", "cp1251")]:
        attached = {"type": "input_file", "file_data": encoded(text.encode(encoding))}
        assert text in qwen.prompt(R, [user(attached)])


def in_a_result(path, part):
    if path == R:
        call = {"type": "function_call", "call_id": "c", "name": "f"}
        return [*HI, call, {"type": "function_call_output", "call_id": "c", "output": [part]}]
    if path == M:
        result = {"type": "tool_result", "tool_use_id": "c", "content": [part]}
        return [*HI, assistant({"type": "tool_use", "id": "c", "name": "f"}), user(result)]
    called = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
    return [*HI, called, {"role": "tool", "tool_call_id": "c", "content": [part]}]


@pytest.mark.parametrize("path", [H, R, M])
def test_text_inside_a_wrapper_reaches_the_model(qwen, path):
    plain = as_part("T\nÖl")
    for part in WRAPPED:
        assert qwen.prompt(path, [user(part, "Hi")]) == qwen.prompt(H, [user(plain, "Hi")])
        assert qwen.prompt(path, in_a_result(path, part)) == qwen.prompt(H, in_a_result(H, plain))
    for content in (b"%PDF-1.4 plain", b"\x89PNG", bytes(range(256)), "né ".encode() + b"\xff"):
        with pytest.raises(RequestError, match=r"'input_file', and only text|PDF that is damaged"):
            qwen.prompt(path, [user({"type": "input_file", "file_data": encoded(content)})])


@pytest.mark.parametrize("path", [H, R, M])
def test_a_picture_is_refused_once_and_then_becomes_a_note(qwen, path):
    def histories(part):
        return [
            [user(part, "What?"), assistant("No idea."), *HI],
            [user(part, "What?"), *HI],  # it was refused, and its client sends it again
            in_a_result(path, part),
            [*in_a_result(path, as_part("Here.")), user(part)],
        ]

    picture = PICTURES[path]
    for history, same in zip(histories(picture), histories(as_part(NOTE)), strict=True):
        assert qwen.prompt(path, history) == qwen.prompt(path, same)
    system = {"role": "system", "content": "Be brief."}
    for history in [
        [user(picture)],
        [*HI, assistant("Hello."), user(picture, "What?"), system],
        [user(picture), assistant("It is")],
        [*in_a_result(path, as_part("Here.")), assistant("Yes."), user(picture)],
        [system | {"content": [picture]}, *HI],
    ]:
        with pytest.raises(RequestError, match=f"'{picture['type']}', and only text"):
            qwen.prompt(path, history)


@pytest.mark.parametrize("path", [H, R, M])
def test_a_type_from_the_future_ends_no_session(qwen, path):
    new = {"type": "hologram", "caption": "A fox.", "encrypted_content": "xyz"}
    for turn in [user(new), *[new] * (path == R)]:
        with pytest.raises(RequestError, match="hologram"):
            qwen.prompt(path, [*HI, turn])
        prompt = qwen.prompt(path, [*HI, turn, *HI])
        assert "A fox." in prompt and "xyz" not in prompt


def test_each_result_stays_with_its_call(client):
    def call(name):
        return {"type": "function_call", "call_id": name, "name": name}

    def output(name):
        return {"type": "function_call_output", "call_id": name, "output": name.upper()}

    def calls(*names):
        made = [{"id": name, "function": {"name": name}} for name in names]
        results = [{"role": "tool", "tool_call_id": n, "content": n.upper()} for n in names]
        return [{"role": "assistant", "tool_calls": made}, *results]

    hosted = {"type": "mcp_call", "id": "m", "name": "m", "output": "M"}
    idless = {"type": "function_call_output", "name": "a", "output": "A"}
    late = user("A result from a:\nA")
    for items, messages in [
        ([hosted, assistant("So."), *HI], [*calls("m"), assistant("So."), *HI]),
        ([call("a"), hosted, call("b"), output("b"), output("a")], calls("a", "m", "b")),
        ([call("a"), user("Wait."), output("a")], [*calls("a"), user("Wait.")]),
        ([call("a"), idless], calls("a")),
        ([assistant("So."), idless], [assistant("So."), late]),
        (
            [call("a"), output("a"), assistant("So."), output("a")],
            [*calls("a"), assistant("So."), late],
        ),
    ]:
        assert client.prompt(R, HI + items) == client.prompt(H, HI + messages)


def test_a_result_whose_call_was_cut_from_the_history_reaches_the_model(client):
    for path in (H, R, M):
        result = in_a_result(path, as_part("Sleet."))[-1]
        for history in ([result, *HI], [*HI, result], [*HI, assistant("So."), result]):
            assert "Sleet." in client.prompt(path, history)


def test_reasoning_comes_back_to_the_same_turn_in_every_api(clients, client):
    text = "Hm.</think>\n\nLook.\n\n" + written("weather", city="Oslo").partition("\n\n")[2]
    qwen, tool = clients["qwen"], {"name": "weather", "input_schema": CITY}
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    called = {"role": "assistant", "content": "Look."}
    called["tool_calls"] = [{"id": "c", "type": "function", "function": function}]
    result = {"role": "tool", "tool_call_id": "c", "content": "sleet"}
    thinking = {"type": "thinking", "thinking": "Hm."}
    turns = [
        called | {"reasoning": "Hm."},
        called | {"reasoning_content": "Hm."},
        called | {"reasoning_content": "", "reasoning": "Hm."},
        called | assistant(thinking, "Look."),
    ]
    histories = [(H, [turn, result]) for turn in turns]

    include = ["reasoning.encrypted_content"]
    response, _ = qwen.say(text, R, HI, tools=[WEATHER], include=include)
    client.api.history().save(response, Encoded.of([]))
    thought, said, call = response["output"]
    output = {"type": "function_call_output", "call_id": call["call_id"], "output": "sleet"}
    for kept in ("content", "encrypted_content", "id"):
        item = {"type": "reasoning", "summary": [], kept: thought[kept]}
        histories.append((R, [item, said, call, output]))
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    histories.append((R, [said, summary | {"encrypted_content": "another's"}, call, output]))

    for display in ("summarized", "omitted"):
        settings = {"tools": [tool], "thinking": {"type": "adaptive", "display": display}}
        blocks = qwen.say(text, M, HI, **settings)[0]["content"]
        answer = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "sleet"}
        histories.append((M, [assistant(*blocks), user(answer)]))

    for after in ([], [assistant("Sleet."), *HI]):
        assert len({client.prompt(path, HI + turns + after) for path, turns in histories}) == 1
    assert "Hm." in qwen.prompt(H, HI + histories[0][1])


@pytest.mark.parametrize(
    ("path", "history", "body", "named"),
    [
        (R, [*HI, {"type": "compaction_trigger"}], {}, "compaction_trigger"),
        (R, [*HI, {"type": "mcp_approval_response", "approve": True}], {}, "no MCP server"),
        (R, [{"type": "configuration_update", "reasoning": {"effort": 3}}, *HI], {}, "effort"),
        (R, [{"type": "configuration_update", "tools": {"add": 3}}], {}, r"input\[0\].tools"),
        (R, [{"type": "additional_tools", "tools": [3]}], {}, r"input\[0\].tools\[0\]"),
        (R, HI, {"tools": [{"type": "namespace", "name": "n" * 257, "tools": []}]}, "256"),
        (M, HI, {"thread": {"type": "continue", "previous_message_id": "m"}}, "thread"),
        (M, HI, {"resumption": {"type": "enabled", "token": "t"}}, "resumption"),
        (M, HI, {"compaction": {"type": "summarize"}}, "compaction"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_mislead_is_refused_by_name(qwen, path, history, body, named):
    with pytest.raises(RequestError, match=named):
        qwen.open(path, history, **body)


def test_short_references_cannot_stand_for_endless_text(qwen):
    group = {"type": "namespace", "name": "n", "tools": [WEATHER | {"name": "f" * 2**16}]}
    update = {"add": [{"reference": {"type": "namespace", "name": "n"}}] * 200}
    with pytest.raises(RequestError, match="8 MiB"):
        qwen.open(R, [*HI, {"type": "configuration_update", "tools": update}], tools=[group])


def with_result(path, result, name="f"):
    if path == R:
        call = {"type": "function_call", "call_id": "1", "name": name, "arguments": "{}"}
        return [*HI, call, {"type": "function_call_output", "call_id": "1", "output": result}]
    if path == M:
        call = {"type": "tool_use", "id": "1", "name": name, "input": {}}
        block = {"type": "tool_result", "tool_use_id": "1", "content": result}
        return [*HI, assistant(call), user(block)]
    calls = [{"id": "1", "function": {"name": name, "arguments": "{}"}}]
    return [*HI, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": result}]


@pytest.mark.parametrize("path", [H, R, M])
@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ("cut \ud83d", "cut \ufffd"),
        (["one", "two"], "one\ntwo"),
        ({"temp": 3}, '{"temp": 3}'),
        ([{"type": "text", "text": None}, {"type": "text", "text": "kept", "file": "a"}], "kept"),
    ],
    ids=range(4),
)
def test_an_odd_result_ends_no_session(qwen, path, result, shown):
    assert shown in qwen.prompt(path, with_result(path, result, name=""))


def test_a_tools_own_object_comes_whole(qwen):
    result = {"id": "ORD-7", "type": "file", "amount": 3}
    assert json.dumps(result) in qwen.prompt(R, with_result(R, result))


def test_messages_keeps_sentences_instructions_and_turns(qwen):
    texts = [{"type": "text", "text": text} for text in ("Grass is ", "green", ".")]
    texts[1]["citations"] = [{"type": "char_location"}]
    system = "x-anthropic-billing-header: cc=1\nYou are Bob."
    prompt = qwen.prompt(M, [*HI, assistant(*texts), user()], system=system)
    assert "Grass is green.<|im_end|>" in prompt and "system\nYou are Bob." in prompt
