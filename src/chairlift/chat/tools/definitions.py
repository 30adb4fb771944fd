"""Tools as a request defines them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from chairlift.errors import RequestError
from chairlift.grammar.json_schema.document import Budget
from chairlift.grammar.json_schema.shapes import Node
from chairlift.grammar.json_schema.shaping import shape_of
from chairlift.validation import Rule, keyed

MAX_TOOLS = 128

Tool = Mapping[str, Any]  # OpenAI's: {"type": "function", "function": {...}}
Schema = Mapping[str, Any]

_FUNCTION = keyed(name=Annotated[str, Rule(str, min_length=1)], parameters=NotRequired[dict | None])
_TOOL: Any = keyed(type=Literal["function"], function=_FUNCTION)
_TOOLS = Rule(Sequence[_TOOL], max_length=MAX_TOOLS)


def checked_tools(tools: Any) -> Sequence[Tool]:
    try:
        _TOOLS.check("tools", tools)
    except ValueError as error:
        raise RequestError(str(error), param="tools") from None
    return tools


def parameters(tool: Tool) -> Schema:
    """A function that declares no arguments takes none."""
    schema = dict(tool["function"].get("parameters") or {"properties": {}})
    if "properties" in schema and schema["properties"] in ({}, None):  # Go's empty map is null
        schema.setdefault("unevaluatedProperties", False)
    return schema


def arguments_of(schema: Schema, budget: Budget) -> Node:
    return shape_of(schema, budget, {"type": "object"})
