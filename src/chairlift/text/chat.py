"""Chat templates, rendered as transformers renders them."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chairlift.errors import ModelError, RequestError, brief
from chairlift.request import Conversation
from chairlift.text.tools.dialect import Dialect
from chairlift.text.tools.dialects import FALLBACK, dialect_of
from chairlift.text.tools.prompt import supplement

_ROLES = ("system", "developer", "user", "assistant", "tool")
_END = secrets.token_hex(12)
_MEDIA = (
    *("image", "images", "image_url", "image_embeds", "image_pil", "input_image"),
    *("audio", "audio_url", "input_audio", "video", "videos", "video_url", "file", "input_file"),
)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    """`sources` maps names to templates: "default", and perhaps "tool_use"."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.sources = sources
        self.special_tokens = special_tokens
        try:
            self._templates = {s: _ENVIRONMENT.from_string(s) for s in sources.values()}
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from None
        dialects = [dialect for source in sources.values() if (dialect := dialect_of(source))]
        self.markup = {token for dialect in dialects for token in dialect.markup}
        self.stops = {token for dialect in dialects for token in dialect.stops}

    def dialect(self, variables: Mapping[str, Any]) -> Dialect:
        return dialect_of(self.source(variables)) or FALLBACK

    def source(self, variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables.get("tools") and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise RequestError("this model has no chat template: send raw text, or supply one")
        return self.sources[name]

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        source = self.source(variables)
        messages = normalise(conversation, keep_developer="developer" in source)
        messages, tools = supplement(messages, source, variables.get("tools"))
        context: dict[str, Any] = {"add_generation_prompt": True, "documents": None}
        context |= {**self.special_tokens, **variables, "messages": messages, "tools": tools}
        if switch(variables, "continue_final_message"):
            return self._left_open(source, context, variables)
        return self._run(source, context)

    def _left_open(self, source: str, context: dict[str, Any], variables: Mapping[str, Any]) -> str:
        """Cut where the last message's text ends, which a mark shows."""
        if variables.get("add_generation_prompt"):
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot be used together",
                param="continue_final_message",
            )
        *earlier, last = context["messages"]
        marked = [*earlier, last | {"content": f"{last['content']}{_END} "}]
        text = self._run(source, context | {"messages": marked, "add_generation_prompt": False})
        before, found, after = text.rpartition(_END)
        if not found or "tool_calls" in last:
            raise RequestError(
                "continue_final_message needs a last message whose text the template writes last",
                param="continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()  # as the template trims

    def _run(self, source: str, context: dict[str, Any]) -> str:
        try:
            return self._templates[source].render(context)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(
                f"the chat template refused the messages: {brief(str(error))}", param="messages"
            ) from None


def switch(variables: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if not isinstance(value := variables.get(name), bool | None):
        raise RequestError(f"{name} must be true or false, not {brief(value)}", param=name)
    return default if value is None else value


def normalise(conversation: Conversation, keep_developer: bool = False) -> list[dict[str, Any]]:
    """Brings OpenAI's forms of a message to the one that templates expect.

    Templates drop what they do not know without a word: a list as content, or an unusual role.
    """
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        _refuse("messages must be a list with at least one message")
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
        if "content" not in message and message["role"] == "user":
            _refuse(f"{where} has no content")
        message["content"] = _text(message.get("content", ""), where)
        if "tool_calls" in message:
            message["tool_calls"] = _calls(message["tool_calls"], where)
        messages.append(message)
    return messages


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) and not _media(content):
        _refuse(f"{where}.content must be text or a list of text parts")
    for part in content if isinstance(content, list) else [content]:
        if _media(part) or not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = _media(part) or (part.get("type") if isinstance(part, Mapping) else part)
            _refuse(f"{where}.content has a part of type {brief(kind)}, and only text is supported")
    return "\n".join(part["text"] for part in content)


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
            arguments = function.get("arguments") or {}
            function["arguments"] = (
                json.loads(arguments) if isinstance(arguments, str) else arguments
            )
            if not isinstance(function["arguments"], Mapping) or not function["name"]:
                raise ValueError
    except (KeyError, TypeError, ValueError, RecursionError):
        _refuse(f"{where}.tool_calls must each have a function with a name and a JSON object")
    return [{**call, "function": f} for call, f in zip(calls, functions, strict=True)]


def _refuse(message: str) -> NoReturn:
    raise RequestError(message, param="messages")
