"""An image, a sound or a video is refused by name, whichever way it comes in."""

import json

import numpy as np
import pytest
from apis import CHAT
from dialects import Player

from chairlift import LLM, RequestError
from chairlift.cli import main

TEXT = {"type": "text", "text": "What is this?"}
MESSAGES = [
    *(
        ({"content": [*beside, {"type": kind, kind: {"url": "x"}}]}, kind)
        for kind in ("image_url", "image", "input_image", "input_audio", "video")
        for beside in ([], [TEXT])
    ),
    ({"content": [{"image": "x"}]}, "image"),
    ({"content": [{"type": "image_url", "image_url": "x", "text": ""}]}, "image_url"),
    ({"content": {"type": "image", "url": "x"}}, "image"),
    ({"content": "What is this?", "images": ["x"]}, "images"),
    ({"images": ["x"]}, "images"),
]
CASES = [([{"role": "user", **message}], kind) for message, kind in MESSAGES]


def refusal(kind):
    return pytest.raises(RequestError, match=rf"messages\[0\].* '?{kind}'?, and only text")


def test_in_the_library(tiny):
    pixels = [{"role": "user", "content": "a", "image": np.zeros((2, 2))}]
    with LLM(tiny) as llm:
        for messages, kind in [*CASES, (pixels, "image")]:
            with refusal(kind):
                llm.chat([messages])


def test_in_the_chat_route_and_in_tokenize(tiny):
    api = Player(tiny).api
    for messages, kind in CASES:
        for tools in (None, [{"type": "function", "function": {"name": "f"}}]):
            with refusal(kind):
                api.open(CHAT, {"messages": messages, "tools": tools})
            with refusal(kind):
                api.tokenize({"messages": messages, "tools": tools})
    with pytest.raises(RequestError, match="image_data is not supported"):
        api.open("/v1/completions", {"prompt": "a", "image_data": [{"data": "x"}]})
    assert api.tokenize({"messages": [{"role": "user", "content": [TEXT], "images": []}]})["count"]


def test_in_a_batch_file(tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    plain = [{"role": "user", "content": [TEXT]}]
    rows = [
        {"custom_id": i, "url": CHAT, "body": {"messages": messages, "max_tokens": 1}}
        for i, messages in enumerate([plain, *(messages for messages, _ in CASES)])
    ]
    source.write_text("\n".join(map(json.dumps, rows)))
    assert main(["batch", str(source), "-o", str(output), "--model", str(tiny)]) == 3
    for line, (_, kind) in zip(output.read_text().splitlines()[1:], CASES, strict=True):
        assert kind in line and "only text is supported" in line
