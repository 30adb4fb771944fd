"""Tool round trips and thinking budgets on a real model, through the three APIs' own clients.

    python benchmarks/conversations.py HuggingFaceTB/SmolLM3-3B

Sampling is the model's default, with a fixed seed. Other flags go to the server. An answer is clean
if it ends by itself, has no marker and no further call, and holds a fact that only the result gave.
"""

import argparse
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anthropic
from tables import ROOT, report

sys.path.insert(0, str(ROOT / "tests"))
from servers import serving

MOST = 768  # tokens of a reply
MARKER = re.compile(r"</?(think|tool_call|tool_response|response)>|<\||^(user|assistant)\n", re.M)

# A function, what it does, and its parameter.
TOOLS = {
    "get_weather": ("Gives the current weather in a city.", "city"),
    "find_order": ("Gives the status of a customer's order.", "order_id"),
    "stock_level": ("Tells how many of a product are in the warehouse.", "product"),
    "read_file": ("Gives the text of a file.", "path"),
    "next_train": ("Gives the next departure for a destination.", "destination"),
}
# A question, the result of its call, and what a right answer has.
TRIPS = [
    ("Weather in Bern?", {"temp_c": 21, "sky": "sunny"}, "21"),
    ("Do I need a coat in Oslo today?", {"temp_c": -7, "sky": "snow"}, "7|snow"),
    ("Wie ist das Wetter gerade in Graz?", {"temp_c": 14, "sky": "fog"}, "14"),
    ("How windy is it in Wellington now?", {"temp_c": 12, "wind_kmh": 63}, "63"),
    ("Where is my order A-1042?", {"status": "in transit", "last_seen": "Rotterdam"}, "Rotterdam"),
    ("Has order 77812 shipped?", {"status": "held", "reason": "unpaid invoice"}, "invoice"),
    ("When will order ZX-9 arrive?", {"status": "shipped", "arrives": "Thursday"}, "Thursday"),
    ("Please check order 5530.", {"error": "that order was cancelled"}, "cancel"),
    ("How many kettles do we have?", {"in_stock": 348}, "348"),
    ("Are there any desk lamps left?", {"in_stock": 0, "restock": "March"}, "March"),
    ("Do we have 50 tents in the warehouse?", {"in_stock": 37}, "37"),
    ("¿Cuántas sillas quedan en el almacén?", {"in_stock": 126}, "126"),
    (
        "Read config.toml: which port does it set?",
        "[server]\nport = 8443",
        "8443",
    ),
    ("What is first in todo.txt?", "1. Renew the passport\n2. Water the plants", "passport"),
    ("Read the file version.txt, and tell me what it says.", "4.17.2", r"4\.17\.2"),
    ("Read build.log and say briefly what went wrong.", "error: libfoo.so was not found", "libfoo"),
    ("When is the next train to Lyon?", {"leaves": "14:52", "platform": 9}, ":52"),
    ("Which platform for the next train to Leeds?", {"leaves": "08:10", "platform": 16}, "16"),
    ("Is the next train to Basel on time?", {"leaves": "19:05", "delay_minutes": 25}, "25"),
    ("I need to get to Porto. When can I leave?", {"leaves": "06:37", "platform": 2}, ":37"),
]
QUESTIONS = [
    "Capital of Peru?",
    "17+25?",
    "Name a gas lighter than air.",
    "How many days are in a leap year?",
    "Translate 'good morning' into French.",
]
BUDGETS = [round(10 + 90 * step / 19) for step in range(20)]

SCHEMAS = {
    name: {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    for name, (_, key) in TOOLS.items()
}
FUNCTIONS = [
    {"name": name, "description": text, "parameters": SCHEMAS[name]}
    for name, (text, _) in TOOLS.items()
]


class Reply(NamedTuple):
    text: str
    ended: bool
    calls: list[str]  # their ids
    history: list[Any]  # what a client appends


class Chat:
    def __init__(self, server: Any) -> None:
        self.sdk = server.sdk.with_options(timeout=3600)

    def ask(self, history: list[Any], **more: Any) -> Reply:
        tools = [{"type": "function", "function": function} for function in FUNCTIONS]
        more = {"tools": tools, "max_tokens": MOST, "seed": 0} | more
        (choice,) = self.sdk.chat.completions.create(model="m", messages=history, **more).choices
        message, ended = choice.message, choice.finish_reason != "length"
        ids = [call.id for call in message.tool_calls or ()]
        return Reply(message.content or "", ended, ids, [message.model_dump(exclude_none=True)])

    def unreasoned(self, said: list[Any]) -> list[Any]:
        return [{key: value for key, value in said[0].items() if "reasoning" not in key}]

    def results(self, ids: list[str], text: str) -> list[Any]:
        return [{"role": "tool", "tool_call_id": each, "content": text} for each in ids]


class Responses(Chat):
    def ask(self, history: list[Any], **more: Any) -> Reply:
        tools = [{"type": "function", **function} for function in FUNCTIONS]
        response = self.sdk.responses.create(
            model="m", input=history, tools=tools, max_output_tokens=MOST, extra_body={"seed": 0}
        )
        ids = [item.call_id for item in response.output if item.type == "function_call"]
        items = [item.model_dump(exclude_none=True) for item in response.output]
        return Reply(response.output_text, response.status == "completed", ids, items)

    def unreasoned(self, said: list[Any]) -> list[Any]:
        return [item for item in said if item["type"] != "reasoning"]

    def results(self, ids: list[str], text: str) -> list[Any]:
        return [{"type": "function_call_output", "call_id": each, "output": text} for each in ids]


class Messages(Chat):
    def __init__(self, server: Any) -> None:
        self.sdk = anthropic.Anthropic(base_url=server.url, api_key=server.key, timeout=3600)

    def ask(self, history: list[Any], **more: Any) -> Reply:
        tools = [
            {"name": name, "description": text, "input_schema": SCHEMAS[name]}
            for name, (text, _) in TOOLS.items()
        ]
        message = self.sdk.messages.create(
            model="m", messages=history, tools=tools, max_tokens=MOST, extra_body={"seed": 0}
        )
        text = "".join(block.text for block in message.content if block.type == "text")
        ids = [block.id for block in message.content if block.type == "tool_use"]
        blocks = [block.model_dump(exclude_none=True) for block in message.content]
        said = [{"role": "assistant", "content": blocks}]
        return Reply(text, message.stop_reason != "max_tokens", ids, said)

    def unreasoned(self, said: list[Any]) -> list[Any]:
        blocks = [block for block in said[0]["content"] if block["type"] != "thinking"]
        return [{"role": "assistant", "content": blocks}]

    def results(self, ids: list[str], text: str) -> list[Any]:
        blocks = [{"type": "tool_result", "tool_use_id": each, "content": text} for each in ids]
        return [{"role": "user", "content": blocks}]


def round_trip(api: Chat, trip: tuple[str, Any, str]) -> tuple[bool, bool, bool]:
    """Whether it called, and if the answer was clean with the reasoning sent back, and without."""
    question, result, fact = trip
    asked = [{"role": "user", "content": question}]
    if not (first := api.ask(asked)).calls:
        print(f"{question} {first.history}", file=sys.stderr)
        return False, False, False
    results = api.results(first.calls, result if isinstance(result, str) else json.dumps(result))

    def clean(said: list[Any]) -> bool:
        reply = api.ask(asked + said + results)
        right = reply.ended and not reply.calls and re.search(fact, reply.text, re.IGNORECASE)
        if right and not MARKER.search(reply.text):
            return True
        print(f"{question} {said} {reply.history}", file=sys.stderr)
        return False

    return True, clean(first.history), clean(api.unreasoned(first.history))


def capped(api: Chat, index: int) -> bool:
    question, budget = QUESTIONS[index % len(QUESTIONS)], BUDGETS[index]
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    reply = api.ask(asked, tools=None, extra_body={"thinking_token_budget": budget})
    print(f"{budget} {question} {reply.text!r}", file=sys.stderr)
    return bool(reply.text.strip()) and not MARKER.search(reply.text)


def main() -> None:
    apis = {"chat": Chat, "responses": Responses, "messages": Messages}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--tasks", nargs="+", default=[*apis, "budgets"])
    parser.add_argument("--out", type=Path)
    flags, others = parser.parse_known_args()
    rows = []
    with serving(flags.model, *others) as server, ThreadPoolExecutor(len(TRIPS)) as pool:
        for name in (name for name in apis if name in flags.tasks):
            trips = pool.map(partial(round_trip, apis[name](server)), TRIPS)
            called, sent, unsent = map(sum, zip(*trips, strict=True))
            row = {"task": name, "tries": len(TRIPS), "called": called}
            rows.append(row | {"clean": sent, "clean without reasoning": unsent})
        if "budgets" in flags.tasks:
            clean = sum(pool.map(partial(capped, Chat(server)), range(len(BUDGETS))))
            rows.append({"task": "budgets", "tries": len(BUDGETS), "clean": clean})
    report(rows, flags.out)


if __name__ == "__main__":
    main()
