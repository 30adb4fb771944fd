"""The tools that Responses defines and a client runs. The type of each names its function."""

from typing import Any, NamedTuple

from chairlift.chat.request import function_tool
from chairlift.chat.tools.definitions import Tool
from chairlift.chat.tools.dialect import to_text
from chairlift.protocol.schemas import Object
from chairlift.protocol.toolbox import arguments_schema

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}


class BuiltIn(NamedTuple):
    field: str  # of a call's item, which holds the arguments
    description: str
    parameters: Object
    implied: Object  # arguments that the item needs, and a model need not write


BUILT_IN = {
    "tool_search": BuiltIn(
        "arguments",
        "Searches for more functions, which can then be called.",
        arguments_schema(["query"], query=_TEXT),
        {},
    ),
    "shell": BuiltIn(
        "action",
        "Runs shell commands, one after another.",
        arguments_schema(["commands"], commands=_TEXTS, timeout_ms={"type": "integer"}),
        {},
    ),
    "local_shell": BuiltIn(
        "action",
        "Runs a program. command is its name, followed by its arguments.",
        arguments_schema(["command"], command=_TEXTS, working_directory=_TEXT),
        {"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltIn(
        "operation",
        "Creates, updates or deletes a file. In diff, a line to add starts with +, a line to "
        "remove with -, and a line that stays with a space. Each change to an existing file "
        "starts with the line @@. To delete a file, leave diff empty.",
        arguments_schema(
            ["type", "path", "diff"],
            type=_TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
        {},
    ),
}


def built_in_tool(tool: Object) -> Tool | None:
    """None for one that a provider would have to run."""
    if not (built_in := BUILT_IN.get(kind := tool["type"])):
        return None
    description = built_in.description
    match tool:
        case {"type": "tool_search", "execution": "client"}:
            parameters = tool.get("parameters") or built_in.parameters
            return function_tool(kind, tool.get("description") or description, parameters)
        case {"type": "tool_search"}:
            return None
        case {"environment": {"type": place}} if place != "local":
            return None
        case {"environment": {"skills": [_, *_] as skills}}:
            description += f" These skills are folders with instructions: {to_text(skills)}"
    # Strict, since clients read these calls into types of their own.
    return function_tool(kind, description, built_in.parameters, strict=True)


def call_item(kind: str, arguments: Object) -> Object:
    built_in = BUILT_IN[kind]
    item = {"type": f"{kind}_call", built_in.field: built_in.implied | arguments}
    return item | {"execution": "client"} if kind == "tool_search" else item


def call_arguments(kind: str, item: Object) -> Any:
    """As the model wrote them, though a client has filled in the fields that were left out."""
    field, _, _, implied = BUILT_IN[kind]
    if not isinstance(arguments := item.get(field), dict):
        return arguments
    return {name: value for name, value in arguments.items() if value != implied.get(name)}
