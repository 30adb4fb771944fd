"""The tools of Messages. A deferred one is shown, and may be called, once a result names it."""

from typing import Any

from chairlift.chat.request import Calling, function_tool, named_tools, unknown_choice
from chairlift.errors import RequestError
from chairlift.protocol.schemas import Object
from chairlift.text.tools.definitions import Tool, checked_tools
from chairlift.text.tools.dialect import to_text


class Toolbox:
    """Hosted tools, such as web search, are left out: agents offer them unasked."""

    def __init__(self, given: list[Object], choice: Object) -> None:
        self._choice = choice
        self._deferred: dict[str, Tool] = {}
        self._loaded: list[Tool] = []
        # A hosted search cannot run here, so nothing would ever load what it is to find.
        hosted_search = any(str(tool.get("type")).startswith("tool_search") for tool in given)
        listed = []
        for index, tool in enumerate(given):
            if tool.get("type") not in (None, "custom"):
                continue
            name, schema = tool.get("name"), tool.get("input_schema")
            if not (name and isinstance(name, str) and isinstance(schema, dict)):
                raise RequestError(f"tools[{index}] needs name and input_schema", param="tools")
            function = function_tool(name, tool.get("description"), schema, tool.get("strict"))
            if tool.get("defer_loading") and not hosted_search and name != choice.get("name"):
                self._deferred[name] = function
            else:
                listed.append(function)
        self.listed = checked_tools(listed)

    def load(self, name: str) -> str:
        """What stands in a reference's place. In the list it would spoil the cached prefix."""
        if not (tool := self._deferred.pop(name, None)):
            return f"The function {name} is described above."
        self._loaded.append(tool)
        return f"You can now call this function:\n{to_text(tool['function'])}"

    def calling(self) -> Calling:
        tools = checked_tools([*self.listed, *self._loaded])
        several = not self._choice.get("disable_parallel_tool_use")
        choice: Any = self._choice
        match choice:
            case {"type": "none"}:
                return Calling()
            case {"type": "auto"}:
                return Calling(tools, False, several)
            case {"type": "any"} if tools:
                return Calling(tools, True, several)
            case {"type": "tool"}:
                return Calling(named_tools(tools, [choice.get("name")]), True, several=False)
        raise unknown_choice(choice)
