"""Tools and calls as a Python program has them, brought to the form of chat completions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from chairlift.chat.tools.calling import Calling, calling_of
from chairlift.chat.tools.definitions import Tool, checked_tools
from chairlift.errors import RequestError, brief
from chairlift.request import ToolCall

Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]
ToolChoice = str | Mapping[str, Any] | Callable[..., Any] | None


def read_tools(tools: Tools | None, choice: ToolChoice) -> tuple[Sequence[Tool], Calling]:
    """The tools that the prompt lists, and those that may be called."""
    if not isinstance(tools, list | tuple | None):
        raise RequestError(f"tools must be a list, not {brief(tools)}", param="tools")
    listed = checked_tools([_tool(each) for each in tools or ()])
    if callable(choice):
        choice = {"type": "function", "function": {"name": _name(choice)}}
    elif isinstance(choice, str) and choice not in ("auto", "none", "required"):
        choice = {"type": "function", "function": {"name": choice}}
    return listed, calling_of(choice or "auto", listed)


def with_plain_calls(message: Any) -> Any:
    """A message may hold the `ToolCall`s of an earlier result, or dicts of their fields."""
    if not isinstance(message, Mapping) or not isinstance(message.get("tool_calls"), list | tuple):
        return message
    return {**message, "tool_calls": [_plain(call) for call in message["tool_calls"]]}


def _plain(call: Any) -> Any:
    match vars(call) if isinstance(call, ToolCall) else call:
        case {"name": name, "arguments": arguments, **rest}:
            return rest | {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call


def _tool(given: Any) -> Any:
    if callable(given):
        return {"type": "function", "function": _described(given)}
    if isinstance(given, Mapping) and "function" not in given and "name" in given:
        function = {key: value for key, value in given.items() if key != "type"}
        if "input_schema" in function:  # as Anthropic names it
            function["parameters"] = function.pop("input_schema")
        return {"type": "function", "function": function}
    return given


def _described(function: Callable[..., Any]) -> dict[str, Any]:
    """By its name, its docstring and its signature. A pydantic model is described by its fields."""
    name = _name(function)
    try:
        adapter = pydantic.TypeAdapter[Any](_unbound(function))
        schema = adapter.json_schema(schema_generator=_Untitled)
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RequestError(f"the tool {name} has no JSON Schema: {cause}", param="tools") from None
    if schema.get("type") == "array":
        raise RequestError(f"the tool {name} must take its arguments by name", param="tools")
    for repeated in ("title", "description"):
        schema.pop(repeated, None)
    text = inspect.cleandoc(_unwrapped(function).__doc__ or "")
    return {"name": name, **({"description": text} if text else {}), "parameters": schema}


def _name(function: Callable[..., Any]) -> str:
    name = getattr(_unwrapped(function), "__name__", "")
    if not name.isidentifier():
        raise RequestError(f"the tool {brief(function)} has no name: use def", param="tools")
    return name


def _unbound(function: Callable[..., Any]) -> Any:
    """What a partial has bound by name is the program's, so the model is not shown it."""
    if not isinstance(function, partial):
        return function
    given = inspect.signature(function, eval_str=True).parameters
    free = [each for name, each in given.items() if name not in function.keywords]

    def stand_in() -> None: ...

    vars(stand_in)["__signature__"] = inspect.Signature(free)
    stand_in.__annotations__ = {p.name: p.annotation for p in free if p.annotation is not p.empty}
    return stand_in


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, partial) else function


class _Untitled(GenerateJsonSchema):
    """A title repeats the name, and costs tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
