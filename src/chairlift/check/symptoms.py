"""Signs in a finished reply that the engine has misread or misled the model.

They go by what a client would see, and not by what the engine holds to be its state.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from chairlift.request import Choice
from chairlift.text.control import LOOKS_SPECIAL
from chairlift.text.tokenizer import Tokenizer

_REASONING = re.compile(r"</?(think|thinking|response)>|\[/?THINK\]|<\|channel>|<channel\|>")
_CLOSING = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|end\|>")
_CALLING = re.compile(r"<\W?\W?tool_calls?\W?>|\[TOOL_CALLS\]|</function>")
# A whole call in each of the notations that are not JSON, of the function that is called NAME.
_CALLS = (
    r"<function\W+(name\W+)?NAME\W*>.*</function>",
    r"NAME\s*(\[CALL_ID\]\w*)?\[ARGS\]\s*\{.*\}",
    r"call:NAME\{.*\}",
    r"to=functions\.NAME.*\{.*\}",
    r"^\W*(\w+\W+)?\[NAME\(.*\)\]",
)


def fault_in(choice: Choice, tokenizer: Tokenizer, tools: Collection[str] = ()) -> str | None:
    """In words. `tools` has the names of those that the model was given."""
    for token in choice.token_ids[:-1]:
        if token in tokenizer.special_ids:
            return f"the answer went on past {tokenizer.decode([token])}"
    if any(_spells_call(choice.text, name) for name in tools):
        return "a call was left as text"
    marker = _REASONING.search(choice.text)
    if choice.tool_calls or not _CALLING.search(choice.text):  # or it is in a botched call
        marker = marker or _CALLING.search(choice.text) or LOOKS_SPECIAL.search(choice.text)
    if marker:
        return f"the content has the marker {marker[0][:40]}"
    said = choice.text.strip() or choice.tool_calls
    closed = _CLOSING.search(tokenizer.decode(choice.token_ids))
    if choice.finish_reason == "stop" and choice.reasoning.strip() and not (said or closed):
        return "the answer was left in the reasoning"
    return None


def _spells_call(text: str, name: str) -> bool:
    """A call that is cut off, malformed or in no tags is the model's mistake."""
    if any(re.search(form.replace("NAME", name), text, re.DOTALL) for form in _CALLS):
        return True
    return bool(_CALLING.search(text)) and any(
        found.get("name") == name and found.keys() & {"arguments", "parameters"}
        for found in _objects(text)
    )


def _objects(text: str) -> Iterator[dict[str, Any]]:
    for brace in re.finditer("{", text):
        with suppress(ValueError, RecursionError):
            yield json.JSONDecoder().raw_decode(text, brace.start())[0]
