"""Which tools a reply may call, from a request's `tool_choice`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from chairlift.chat.tools.definitions import Tool
from chairlift.errors import RequestError, brief


class Calling(NamedTuple):
    """The tools that a reply may call, whether it has to, and whether more than once."""

    tools: Sequence[Tool] = ()
    forced: bool = False
    several: bool = True


NO_CALLS = Calling()


def calling_of(choice: Any, tools: Sequence[Tool], several: bool = True) -> Calling:
    """`choice` is spelled as in chat completions."""
    match choice:
        case "none":
            return NO_CALLS
        case "auto":
            return Calling(tools, False, several)
        case "required" if tools:
            return Calling(tools, True, several)
        case {"type": "function"}:
            return Calling(named_tools(tools, [_name(choice)]), True, several=False)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed},
        }:
            return Calling(named_tools(tools, map(_name, allowed)), mode == "required", several)
    raise unknown_choice(choice)


def named_tools(tools: Sequence[Tool], names: Iterable[Any]) -> list[Tool]:
    by_name, chosen = {tool["function"]["name"]: tool for tool in tools}, {}
    for name in names:
        if not isinstance(name, str) or name not in by_name:
            raise RequestError(
                f"tool_choice must name one of the tools, not {brief(name)}", param="tool_choice"
            )
        chosen[name] = by_name[name]
    return list(chosen.values())


def unknown_choice(choice: Any) -> RequestError:
    return RequestError(
        f"tool_choice {brief(choice)} is unknown, or there are no tools", param="tool_choice"
    )


def _name(tool: Any) -> Any:
    match tool:
        case {"function": {"name": name}}:
            return name
    return tool
