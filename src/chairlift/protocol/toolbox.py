"""The tools of a conversation in which they can come and go."""

import json
from collections.abc import Iterable, KeysView, Sequence
from typing import Any

from chairlift.chat.request import function_tool
from chairlift.chat.tools.definitions import Tool, checked_tools
from chairlift.chat.tools.dialect import to_text
from chairlift.chat.tools.history import joined
from chairlift.errors import RequestError

MAX_MENTIONED = 8 * 2**20  # characters

_PER_MENTION = 32  # of the sentence around a name
# Told only that it "can call" a function, a small model explains to its user how to call it.
_ADDED = "This function is now one of your tools. Call it as you call the others."
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Toolbox:
    """A change after the model's first turn is told where it happens.

    In the list at the prompt's start it would spoil the cached prefix.
    """

    def __init__(self) -> None:
        self._known: dict[str, Tool] = {}
        self._listed: dict[str, Tool] = {}
        self._shown: dict[str, Tool] = {}
        self._offered: dict[str, Tool] = {}
        self._mentioned = 0

    @property
    def listed(self) -> Sequence[Tool]:
        return checked_tools(list(self._listed.values()))

    @property
    def offered(self) -> Sequence[Tool]:
        """Those that may be called now."""
        return checked_tools(list(self._offered.values()))

    @property
    def names(self) -> KeysView[str]:
        return self._offered.keys()

    def define(self, tool: Tool) -> str:
        """The model hears of it only once its name is offered."""
        self._known[name := tool["function"]["name"]] = tool
        return name

    def offer(self, names: Iterable[str], late: bool = False) -> str:
        """Returns what tells the model of them."""
        told = []
        in_place = late and bool(self._listed)  # only the list teaches a model how to call
        for name in map(self._counted, names):
            if not (tool := self._known.get(name)):
                told.append(f"The function {name} is not available.")
                continue
            if not in_place:
                self._listed[name] = self._shown[name] = tool
            if self._shown.get(name) == tool:
                told.append(f"{name} is one of your tools, and is described above.")
            else:
                told.append(f"{to_text(tool['function'])}\n{_ADDED}")
            self._offered[name] = self._shown[name] = tool
        return "\n".join(told)

    def withdraw(self, names: Iterable[str], late: bool) -> str:
        """Returns what tells the model of it."""
        gone = [name for name in map(self._counted, names) if self._offered.pop(name, None)]
        if not late:
            for name in gone:
                del self._listed[name], self._shown[name]
        return "\n".join(f"You can no longer call {name}." for name in gone)

    def _counted(self, name: str) -> str:
        """One short reference can stand for many long names, again and again."""
        self._mentioned += len(name) + _PER_MENTION
        if self._mentioned > MAX_MENTIONED:
            problem = f"the changes of tools come to over {MAX_MENTIONED >> 20} MiB of text"
            raise RequestError(problem, param="tools")
        return name


def custom_tool(name: str, description: Any, grammar: Any) -> Tool:
    """OpenAI's custom tools take free text. Models know one as a function of one string."""
    description = str(description or "")
    match grammar:
        case {"syntax": str(syntax), "definition": str(definition)}:
            rule = f"The input follows this {syntax} grammar:\n{definition}"
            description = joined(description, rule)
    return function_tool(name, description, _ONE_TEXT)


def custom_input(arguments: str) -> str:
    text = json.loads(arguments).get("input")
    return text if isinstance(text, str) else arguments


def arguments_schema(required: Sequence[str], **properties: Any) -> dict[str, Any]:
    """For the tools that an API defines itself, and whose form only its makers' models know."""
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False}
