"""The tools of Messages. A deferred one is shown, and may be called, once a block names it."""

from typing import Any

from chairlift.chat.parts import refusal
from chairlift.chat.request import function_tool
from chairlift.chat.tools.calling import Calling, named_tools, unknown_choice
from chairlift.chat.tools.definitions import Tool
from chairlift.chat.tools.dialect import to_text
from chairlift.chat.tools.history import joined
from chairlift.protocol.schemas import Object
from chairlift.protocol.toolbox import Toolbox, arguments_schema

_TEXT = {"type": "string"}
_EDITING = (
    "view shows a file or lists a folder. create writes file_text to a file. str_replace puts "
    "new_str in the place of old_str, which has to occur in the file exactly once."
)
_EDITS: Object = {"path": _TEXT, "file_text": _TEXT, "old_str": _TEXT, "new_str": _TEXT}
_EDITS |= {"view_range": {"type": "array", "items": {"type": "integer"}}}
_COMMANDS = ["view", "create", "str_replace"]  # not insert, whose arguments vary among clients

# The tools that Messages defines and a client runs, by their type without its date.
_BUILT_IN = {
    "bash": ("Runs a command in a bash shell.", arguments_schema(["command"], command=_TEXT)),
    "text_editor": (
        f"Views and edits files. {_EDITING}",
        arguments_schema(["command", "path"], command=_TEXT | {"enum": _COMMANDS}, **_EDITS),
    ),
    "memory": (
        f"Keeps notes between conversations, as files in the folder /memories. {_EDITING}",
        arguments_schema(
            ["command", "path"], command=_TEXT | {"enum": [*_COMMANDS, "delete"]}, **_EDITS
        ),
    ),
}


class MessagesToolbox(Toolbox):
    """Hosted tools, such as web search, are left out: agents offer them unasked."""

    def __init__(self, given: list[Object], choice: Object) -> None:
        super().__init__()
        self._choice = choice
        # A hosted search cannot run here, so nothing would ever load what it is to find.
        hosted_search = any(str(tool.get("type")).startswith("tool_search") for tool in given)
        for index, tool in enumerate(given):
            names = self.declare(tool, f"tools[{index}]")
            if not tool.get("defer_loading") or hosted_search or names == [choice.get("name")]:
                self.offer(names)

    def declare(self, tool: Object, where: str) -> list[str]:
        """Returns its name, or none for a hosted tool."""
        function = _function(tool, where)
        return [self.define(function)] if function else []

    def calling(self) -> Calling:
        tools, several = self.offered, not self._choice.get("disable_parallel_tool_use")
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


def _function(tool: Object, where: str) -> Tool | None:
    kind, name = str(tool.get("type") or "custom"), tool.get("name")
    if kind == "custom":
        description, schema = tool.get("description"), tool.get("input_schema")
    elif built_in := _BUILT_IN.get(kind.rpartition("_")[0]):
        description, schema = built_in
    else:
        return None
    if not (name and isinstance(name, str) and isinstance(schema, dict)):
        raise refusal(where, "needs name and input_schema")
    if examples := tool.get("input_examples"):
        description = joined(str(description or ""), f"Example arguments: {to_text(examples)}")
    return function_tool(name, description, schema, tool.get("strict"))
