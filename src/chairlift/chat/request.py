"""What every chat API asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chairlift.chat.effort import Effort
from chairlift.chat.tools.calling import NO_CALLS, Calling
from chairlift.chat.tools.definitions import Tool
from chairlift.chat.tools.history import Messages
from chairlift.request import SamplingParams


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    messages: Messages  # in the form of chat completions, which is that of templates
    params: SamplingParams
    tools: Sequence[Tool] = ()  # those that the prompt lists, if any may be called
    calling: Calling = NO_CALLS
    effort: Effort | None = None
    include_reasoning: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)


def function_tool(name: str, description: Any, parameters: Any, strict: Any = False) -> Tool:
    """With nothing that was left unsaid, so that one tool is one prompt in every API."""
    optional = {"description": description, "parameters": parameters, "strict": strict or None}
    said = {key: value for key, value in optional.items() if value is not None}
    return {"type": "function", "function": {"name": name, **said}}
