"""The tools of Responses, as the plain functions that a model is taught to call."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from chairlift.chat.parts import refusal
from chairlift.chat.request import function_tool
from chairlift.chat.tools.calling import Calling, calling_of, named_tools, unknown_choice
from chairlift.chat.tools.definitions import Tool
from chairlift.chat.tools.history import joined
from chairlift.errors import RequestError, brief
from chairlift.protocol.responses.built_in import BUILT_IN, built_in_tool
from chairlift.protocol.schemas import Object
from chairlift.protocol.toolbox import Toolbox, custom_tool

MAX_NAMESPACE = 256  # characters of a name, which each function in it repeats


class Origin(NamedTuple):
    """A function as the client knows it."""

    kind: str  # the tool's type
    name: str
    namespace: str | None = None


def flat_name(named: Object) -> Any:
    name, namespace = named.get("name"), named.get("namespace")
    return f"{namespace}__{name}" if namespace else name


class ResponsesToolbox(Toolbox):
    """Hosted tools, such as web search, are left out: agents offer them unasked."""

    def __init__(self, given: list[Object], choice: Any) -> None:
        super().__init__()
        self.origins: dict[str, Origin] = {}
        self._namespaces: dict[str | None, dict[str, None]] = defaultdict(dict)
        self._choice = choice
        self._searches = False  # whether the client finds the deferred tools
        self.offer(self.declare(given, "tools"))

    def declare(self, tools: list[Any], where: str, found: bool = False) -> list[str]:
        """Returns the names to offer. A deferred tool waits until a search has `found` it."""
        flat = [
            each for index, tool in enumerate(tools) for each in _flatten(tool, f"{where}[{index}]")
        ]
        self._searches |= any(origin.kind == "tool_search" for origin, _, _ in flat)
        forced = self._choice.get("name") if isinstance(self._choice, dict) else None
        names, seen = [], set()
        taken = {
            tool["function"]["name"] for origin, tool, _ in flat if origin.kind not in BUILT_IN
        }
        for origin, tool, deferred in flat:
            if origin.kind in BUILT_IN and origin.name in taken:  # the client's function wins
                continue
            if (name := self.define(tool)) in seen and where == "tools":
                raise RequestError(f"two tools are called {brief(name)}", param="tools")
            seen.add(name)
            self.origins[name] = origin
            self._namespaces[origin.namespace][name] = None
            if found or not (deferred and self._searches) or origin.name == forced:
                names.append(name)
        return names

    def referred(self, reference: Any) -> list[str]:
        """The functions that a choice or an update means. A hosted tool has none."""
        match reference:
            case {"type": "function" | "custom"}:
                return [str(flat_name(reference))]
            case {"type": "namespace", "name": str(namespace)}:
                return list(map(self._counted, self._namespaces.get(namespace, ())))
            case {"type": str(kind)} if kind in self.origins and self.origins[kind].kind == kind:
                return [kind]
        return []

    def calling(self, several: bool) -> Calling:
        offered = self.offered
        match self._choice:
            case str():
                return calling_of(self._choice, offered, several)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*named]}:
                names = [name for each in named for name in self.referred(each)]
                waiting = self.origins.keys() - self.names
                tools = named_tools(offered, (name for name in names if name not in waiting))
                if tools or mode == "auto":
                    return Calling(tools, mode == "required", several)
            case choice if names := self.referred(choice):
                return Calling(named_tools(offered, names), True, several=False)
        raise unknown_choice(self._choice)


def _flatten(
    tool: Any, where: str, namespace: str | None = None, about: str = ""
) -> Iterator[tuple[Origin, Tool, bool]]:
    """Each function, and whether it is deferred. `about` is said before its own description."""
    match tool:
        case {"type": "function" | "custom" as kind, "name": str(name)}:
            flat = flat_name({"name": name, "namespace": namespace})
            description = tool.get("description")
            if about:
                description = joined(about, str(description or ""))
            if kind == "custom":
                function = custom_tool(flat, description, tool.get("format"))
            else:
                function = function_tool(
                    flat, description, tool.get("parameters"), tool.get("strict")
                )
            yield Origin(kind, name, namespace), function, bool(tool.get("defer_loading"))
        case {"type": "namespace", "name": str(name), "tools": [*inner]} if not namespace:
            if len(name) > MAX_NAMESPACE:
                raise refusal(where, f"has a name of over {MAX_NAMESPACE} characters")
            if description := tool.get("description"):
                about = f"All functions whose names start with {name}__: {description}"
            for index, each in enumerate(inner):
                yield from _flatten(each, f"{where}.tools[{index}]", name, "" if index else about)
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            if built_in := built_in_tool(tool):
                yield Origin(kind, kind), built_in, False
        case _:
            raise refusal(where, "needs a type and, beside it, a name; a namespace needs tools too")
