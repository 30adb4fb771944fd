"""Messages as clients send them, checked and brought to the one form that templates expect."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NoReturn

from pydantic_core import from_json

from chairlift.chat.gallery import Gallery
from chairlift.chat.marks import join_parts
from chairlift.chat.parts import PartReader, absent, media_in, refuse_unread
from chairlift.chat.tools.history import REASONING, Message, Messages, joined
from chairlift.errors import RequestError
from chairlift.request import Conversation
from chairlift.text.tokenizer import check_unicode

MAX_MESSAGES = 8192

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def normalise(conversation: Conversation, gallery: Gallery | None = None) -> Messages:
    """Brings OpenAI's forms of a message to the one that templates expect.

    Templates drop what they do not know without a word: a list as content, or an unusual role.
    """
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        _refuse("messages must be a list with at least one message")
    if len(conversation) > MAX_MESSAGES:
        _refuse(f"there are {len(conversation):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages: Messages = []
    readers = []
    for index, given in enumerate(conversation):
        where = f"messages[{index}]"
        if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
            _refuse(f"{where} must have a role out of {', '.join(_ROLES)}")
        message = {key: value for key, value in given.items() if not absent(value)}
        _read_content(message, reader := PartReader(where, gallery))
        check_unicode(message["content"], where)
        # Before there were tools, a turn had one call, with no id.
        if "function_call" in message and "tool_calls" not in message:
            call = {"id": f"call_{index}", "type": "function"}
            message["tool_calls"] = [call | {"function": message.pop("function_call")}]
        if message["role"] == "function":
            message |= {"role": "tool", "tool_call_id": f"call_{index - 1}"}
        if "tool_calls" in message:
            message["tool_calls"] = _calls(message["tool_calls"], where)
        messages.append(message)
        readers.append((message["role"], reader))
    refuse_unread(readers)
    return _with_results_in_order(messages)


def developer_as_system(messages: Messages) -> Messages:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def _with_results_in_order(messages: Messages) -> Messages:
    """Most templates write no ids, so a model matches results to calls by their order."""
    ordered: Messages = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result and ordered:
            calls = ordered[-1].get("tool_calls", ())
            places = {str(call["id"]): at for at, call in enumerate(calls) if "id" in call}
            if all(str(result.get("tool_call_id")) in places for result in run):
                run.sort(key=lambda result: places[str(result["tool_call_id"])])
        ordered += run
    return ordered


def _read_content(message: Message, reader: PartReader) -> None:
    """Leaves it one text as content, and its reasoning under both names that templates read."""
    texts, thoughts = [], []
    for name in media_in(message):
        texts.append(reader.field(name, message.pop(name, None)))
    if message.get("refusal") and not message.get("content"):  # OpenAI sets it apart
        message["content"] = message["refusal"]
    if "content" not in message and message["role"] == "user" and not texts:
        _refuse(f"{reader.where} has no content")
    for part in reader.parts(message.get("content", [])):
        match message["role"], part:
            case "assistant", {"type": "thinking", "thinking": thought}:
                thoughts.append(reader.text(thought))
            case "assistant", {"type": "redacted_thinking"}:
                pass
            case _:
                texts.append(reader.part(part))
    message["content"] = join_parts(texts)
    named = (text for name in REASONING if isinstance(text := message.get(name), str) and text)
    if reasoning := next(named, joined(*thoughts)):
        message["reasoning"] = message["reasoning_content"] = reasoning


def _calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Templates encode the arguments themselves, so they need an object, not OpenAI's string."""
    try:
        calls = list(map(_as_function, calls))
        functions = [dict(call["function"]) for call in calls]
        for function in functions:
            function["arguments"] = _arguments(function.get("arguments"))
            if not isinstance(function["name"], str):
                raise ValueError
            function["name"] = function["name"] or "unnamed"  # as a model may have left it
    except (KeyError, TypeError, ValueError):
        _refuse(f"{where}.tool_calls must each have a function with a name")
    return [{**call, "function": f} for call, f in zip(calls, functions, strict=True)]


def _as_function(call: Any) -> Any:
    """A custom tool takes free text, and models know it as a function of one string."""
    match call:
        case {"type": "custom", "custom": {"name": name} as custom}:
            function = {"name": name, "arguments": {"input": custom.get("input") or ""}}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call


def _arguments(given: Any) -> Mapping[str, Any]:
    """A model may have been cut off, or written no object. The conversation has to go on."""
    value = given
    if isinstance(given, str) and given.strip():
        try:
            json.dumps(value := json.loads(given), ensure_ascii=False).encode()
        except (ValueError, RecursionError):  # an escape that is half a character is one too
            value = given
            with suppress(ValueError, TypeError):
                value = from_json(given, allow_partial="trailing-strings")
    if isinstance(value, Mapping):
        return value
    return {} if value is None or not str(value).strip() else {"input": value}


def _refuse(message: str) -> NoReturn:
    raise RequestError(message, param="messages")


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which every text has been through `change`, and so has every key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {each_text(key, change): each_text(item, change) for key, item in value.items()}
    return [each_text(item, change) for item in value] if isinstance(value, list | tuple) else value
