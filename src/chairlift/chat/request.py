"""What every chat API asks for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from chairlift.errors import RequestError, brief
from chairlift.request import SamplingParams
from chairlift.text.tools.definitions import Tool
from chairlift.text.tools.history import Messages

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Calling(NamedTuple):
    """The tools that a reply may call, whether it has to, and whether more than once."""

    tools: Sequence[Tool] = ()
    forced: bool = False
    several: bool = True


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    messages: Messages  # in the form of chat completions, which is that of templates
    params: SamplingParams
    tools: Sequence[Tool] = ()  # those that the prompt lists, if any may be called
    calling: Calling = field(default_factory=Calling)
    effort: Effort | None = None
    include_reasoning: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)


def function_tool(name: str, description: Any, parameters: Any, strict: Any = False) -> Tool:
    """With nothing that was left unsaid, so that one tool is one prompt in every API."""
    optional = {"description": description, "parameters": parameters, "strict": strict or None}
    said = {key: value for key, value in optional.items() if value is not None}
    return {"type": "function", "function": {"name": name, **said}}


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
