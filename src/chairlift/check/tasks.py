"""The questions, each with a pattern that a right answer has."""

from typing import Any, NamedTuple

from chairlift.chat.tools.definitions import Tool


class Question(NamedTuple):
    text: str
    answer: str


class Errand(NamedTuple):
    """A question that takes a call. The answer is in the call's result, and nowhere else."""

    text: str
    tool: str
    argument: str
    result: str
    answer: str


def tool(name: str, description: str, **parameters: str) -> Tool:
    properties = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


QUESTIONS = (
    Question("What is the capital of Peru? Answer in one sentence.", "Lima"),
    Question("What is 17 + 25? Answer in one sentence.", r"42|forty.two"),
    Question("Which planet is known as the red planet? Answer in one sentence.", "Mars"),
)
CAPS = (12, 30, 48)  # tokens of reasoning, one for each question

TOOLS = (
    tool("get_weather", "Gives the current weather in a city.", city="The city's name"),
    tool("find_order", "Gives the status of a customer's order.", order_id="The order's id"),
)
ERRANDS = (
    Errand(
        "What is the weather in Bern right now?",
        "get_weather",
        "Bern",
        '{"temp_c": 21, "sky": "sunny"}',
        "21",
    ),
    Errand(
        "Where is my order A-1042?",
        "find_order",
        "1042",
        '{"status": "in transit", "last_seen": "Rotterdam"}',
        "Rotterdam",
    ),
)

EXTRACTION = (
    "Give the city, the year and all the rivers of this text as JSON: In 1998 the boat left "
    "Mainz, and went up the Main and then down the Moselle."
)
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "year": {"type": "integer", "minimum": 0, "maximum": 3000},
        "rivers": {"type": "array", "items": {"type": "string", "maxLength": 30}, "maxItems": 4},
    },
    "required": ["city", "year", "rivers"],
    "additionalProperties": False,
}
EXTRACTED = r"Mainz.*1998.*Main\b.*Moselle"

NOTE = (
    "Here is a note from the station. The morning train to the coast leaves from platform 7 at "
    "half past eight. The cafe by the entrance opens at six, and sells tea, coffee and soup. "
    "Bicycles go in the last carriage. Lost things are kept in the green office for a month. "
)
FIRST_TURN = Question(NOTE + "From which platform does the train leave?", "7|seven")
SECOND_TURN = Question("And what colour is the office for lost things?", "green")

STORY = "Once upon a time, in a village at the foot of a mountain, there lived"

# Each query, and the one text that goes with it.
RELATED = {
    "How do I bake bread?": "Knead the dough, let it rise, and put the loaf in a hot oven.",
    "Why is my laptop so slow?": "A computer that runs out of memory swaps to disk and crawls.",
    "When did the Roman Empire fall?": "The last emperor in the West was deposed in 476.",
    "What do pandas eat?": "Their diet is almost all bamboo, which they chew for most of the day.",
    "How are tides caused?": "The Moon's gravity pulls the oceans into two bulges.",
}
