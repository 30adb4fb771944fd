"""Messages as clients send them, checked and brought to the one form that templates expect."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from pydantic_core import from_json

from chairlift.errors import RequestError, brief
from chairlift.request import Conversation
from chairlift.text.tools.history import Messages

MAX_MESSAGES = 8192

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MEDIA = (
    *("image", "images", "image_url", "image_embeds", "image_pil", "input_image"),
    *("audio", "audio_url", "input_audio", "video", "videos", "video_url", "file", "input_file"),
)


def normalise(conversation: Conversation, keep_developer: bool = False) -> Messages:
    """Brings OpenAI's forms of a message to the one that templates expect.

    Templates drop what they do not know without a word: a list as content, or an unusual role.
    """
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        _refuse("messages must be a list with at least one message")
    if len(conversation) > MAX_MESSAGES:
        _refuse(f"there are {len(conversation):,} messages, and the limit is {MAX_MESSAGES:,}")
    messages = []
    for index, given in enumerate(conversation):
        where = f"messages[{index}]"
        if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
            _refuse(f"{where} must have a role out of {', '.join(_ROLES)}")
        message = {key: value for key, value in given.items() if not _absent(value)}
        if media := _media(message):
            _refuse(f"{where} has the field {media}, and only text is supported")
        if message["role"] == "developer" and not keep_developer:
            message["role"] = "system"
        if message.get("refusal") and not message.get("content"):  # OpenAI sets it apart
            message["content"] = message["refusal"]
        if "content" not in message and message["role"] == "user":
            _refuse(f"{where} has no content")
        message["content"] = _text(message.get("content", ""), where)
        check_text(message["content"], where)
        if "tool_calls" in message:
            message["tool_calls"] = _calls(message["tool_calls"], where)
        messages.append(message)
    return messages


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) and not _media(content):
        _refuse(f"{where}.content must be text or a list of text parts")
    parts = [_unrefused(part) for part in (content if isinstance(content, list) else [content])]
    for part in parts:
        if _media(part) or not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = _media(part) or (part.get("type") if isinstance(part, Mapping) else part)
            _refuse(f"{where}.content has a part of type {brief(kind)}, and only text is supported")
    return "\n".join(part["text"] for part in parts)


def _unrefused(part: Any) -> Any:
    refusal = isinstance(part, Mapping) and part.get("type") == "refusal"
    return {"text": part.get("refusal")} if refusal else part


def check_text(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{where} is not valid Unicode: it has a lone surrogate at character {error.start}",
            param=where.partition("[")[0],
        ) from None


def _media(part: Any) -> str | None:
    """What a part or a message holds besides text, going by its type or its fields."""
    if not isinstance(part, Mapping):
        return None
    names = (part.get("type"), *(key for key, value in part.items() if not _absent(value)))
    return next((name for name in names if name in _MEDIA), None)


def _absent(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)


def _calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Templates encode the arguments themselves, so they need an object, not OpenAI's string."""
    try:
        functions = [dict(call["function"]) for call in calls]
        for function in functions:
            function["arguments"] = _arguments(function.get("arguments"))
            if not isinstance(function["name"], str) or not function["name"]:
                raise ValueError
    except (KeyError, TypeError, ValueError):
        _refuse(f"{where}.tool_calls must each have a function with a name")
    return [{**call, "function": f} for call, f in zip(calls, functions, strict=True)]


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
