"""The tools of Responses, as the plain functions that a model is taught to call."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from chairlift.chat.request import Calling, function_tool, named_tools, unknown_choice
from chairlift.errors import RequestError, brief
from chairlift.protocol.schemas import Object
from chairlift.text.tools.definitions import Tool, checked_tools
from chairlift.text.tools.history import joined

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    """A function as the client knows it."""

    name: str
    namespace: str | None
    custom: bool  # it takes free text


def flat_name(named: Object) -> Any:
    name, namespace = named.get("name"), named.get("namespace")
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """Hosted tools, such as web search, are left out: agents offer them unasked."""

    def __init__(self, given: list[Object]) -> None:
        self.origins: dict[str, Origin] = {}
        each = (self._flatten(tool, f"tools[{index}]") for index, tool in enumerate(given))
        self.tools = checked_tools([tool for tools in each for tool in tools])

    def calling(self, choice: Any, several: bool) -> Calling:
        match choice:
            case "none":
                return Calling()
            case "auto":
                return Calling(self.tools, False, several)
            case "required" if self.tools:
                return Calling(self.tools, True, several)
            case {"type": "function" | "custom"}:
                return Calling(self._named([choice]), True, several=False)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*named]}:
                if (tools := self._named(named)) or mode == "auto":
                    return Calling(tools, mode == "required", several)
        raise unknown_choice(choice)

    def _named(self, choices: list[Any]) -> list[Tool]:
        own = (
            c for c in choices if isinstance(c, dict) and c.get("type") in ("function", "custom")
        )
        return named_tools(self.tools, map(flat_name, own))

    def _flatten(self, tool: Any, where: str, namespace: str | None = None) -> Iterator[Tool]:
        match tool:
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                flat = flat_name({"name": name, "namespace": namespace})
                if flat in self.origins:
                    raise RequestError(f"two tools are called {brief(flat)}", param="tools")
                self.origins[flat] = Origin(name, namespace, kind == "custom")
                if kind == "custom":
                    yield function_tool(flat, _custom_description(tool), _ONE_TEXT)
                else:
                    parts = map(tool.get, ("description", "parameters", "strict"))
                    yield function_tool(flat, *parts)
            case {"type": "namespace", "name": str(name), "tools": [*inner]} if not namespace:
                for index, each in enumerate(inner):
                    yield from self._flatten(each, f"{where}.tools[{index}]", name)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                pass
            case _:
                raise RequestError(
                    f"{where} needs a type and, beside it, a name; a namespace needs tools too",
                    param="tools",
                )


def _custom_description(tool: Object) -> str:
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            return joined(description, f"The input follows this {syntax} grammar:\n{definition}")
    return description
