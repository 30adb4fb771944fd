"""Ollama's own clients, unchanged, with real models."""

import json
import shutil
import subprocess

import numpy as np
import ollama
import pydantic
import pytest
from checkpoints import GRANITE_1B as CHAT
from encoders import MINILM
from servers import serving

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Oslo?"}]
GREEDY = {"temperature": 0, "num_predict": 64}

JAVASCRIPT = """
import { Ollama } from "ollama";
const [host, model, embedder, given] = process.argv.slice(2);
const { question, weather, tools, format, options } = JSON.parse(given);
const client = new Ollama({ host });
let text = "";
for await (const part of await client.chat({ model, messages: question, options, stream: true }))
  text += part.message.content;
const asking = (await client.chat({ model, messages: weather, tools, options })).message;
const messages = [...weather, asking, { role: "tool", content: "Sleet, 3 degrees" }];
const statuses = [];
for await (const part of await client.pull({ model, stream: true })) statuses.push(part.status);
console.log(JSON.stringify({
  names: (await client.list()).models.map(({ name }) => name),
  text,
  call: asking.tool_calls[0].function,
  answer: (await client.chat({ model, messages, tools, options })).message.content,
  city: JSON.parse((await client.chat({ model, messages: question, format, options })).message.content),
  width: (await client.embed({ model: embedder, input: ["a"] })).embeddings[0].length,
  statuses,
}));
"""


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)


def get_weather(city: str) -> str:
    """Gives the weather in a city.

    Args:
        city: The name of the city
    """
    return "Sleet, 3 degrees"


@pytest.fixture(scope="module")
def server():
    with serving(None, "--on-demand", CHAT, MINILM) as server:
        yield server
        assert "Traceback" not in server.log


def test_the_python_package(server):
    client = ollama.Client(server.url, trust_env=False)
    assert {CHAT, MINILM} <= {model.model for model in client.list().models}
    parts = [*client.chat(CHAT, QUESTION, stream=True, options=GREEDY)]
    text = "".join(part.message.content for part in parts)
    assert "Paris" in text and parts[-1].done_reason == "stop" and parts[-1].load_duration > 1e6
    assert client.generate(CHAT, QUESTION[0]["content"], options=GREEDY).response == text

    asking = client.chat(CHAT, WEATHER, tools=[get_weather], options=GREEDY).message
    (call,) = asking.tool_calls
    result = {"role": "tool", "content": get_weather(**call.function.arguments)}
    told = client.chat(CHAT, [*WEATHER, asking, result], tools=[get_weather], options=GREEDY)
    assert call.function.arguments == {"city": "Oslo"} and "leet" in told.message.content

    shaped = client.chat(CHAT, QUESTION, format=City.model_json_schema(), options=GREEDY)
    assert City.model_validate_json(shaped.message.content).name
    vectors = np.array(client.embed(MINILM, ["snow", "sleet", "taxes"]).embeddings)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2]
    np.testing.assert_allclose(client.embeddings(MINILM, "snow").embedding, vectors[0], atol=1e-6)


def test_langchain(server):
    from langchain_core.messages import ToolMessage
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    settings = {"base_url": server.url, "validate_model_on_init": True}
    settings["client_kwargs"] = {"trust_env": False}
    chat = ChatOllama(model=CHAT, **settings, **GREEDY)
    assert "Paris" in "".join(part.content for part in chat.stream(QUESTION))
    asking = (agent := chat.bind_tools([get_weather])).invoke(WEATHER)
    (call,) = asking.tool_calls
    result = ToolMessage(get_weather(**call["args"]), tool_call_id=call["id"])
    assert "leet" in agent.invoke([*WEATHER, asking, result]).content
    assert chat.with_structured_output(City).invoke(QUESTION).name
    assert len(OllamaEmbeddings(model=MINILM, **settings).embed_query("snow")) == 384


@pytest.mark.skipif(not shutil.which("npm"), reason="it needs Node.js")
def test_the_javascript_package(server, tmp_path):
    install = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "ollama"]
    subprocess.run([*install, "--prefix", tmp_path], check=True)
    (tmp_path / "client.mjs").write_text(JAVASCRIPT)
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {
        "name": "get_weather",
        "description": "Gives the weather in a city.",
        "parameters": city,
    }
    given = {"question": QUESTION, "weather": WEATHER, "options": GREEDY}
    given |= {
        "tools": [{"type": "function", "function": function}],
        "format": City.model_json_schema(),
    }
    command = ["node", "client.mjs", server.url, CHAT, MINILM, json.dumps(given)]
    seen = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert CHAT in seen["names"] and "Paris" in seen["text"] and "leet" in seen["answer"]
    assert seen["call"]["arguments"] == {"city": "Oslo"} and seen["city"]["name"]
    assert (seen["width"], seen["statuses"]) == (384, ["success"])
