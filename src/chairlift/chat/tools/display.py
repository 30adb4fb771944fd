"""Tools' schemas for templates that spell them in a notation of their own.

Such a template reads a few keywords, and shows whatever else it meets as "any" or as nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from chairlift.chat.tools.definitions import Tool, checked_tools
from chairlift.chat.tools.dialect import to_text
from chairlift.chat.tools.history import joined
from chairlift.grammar.json_schema.values import pointed_at

Schema = dict[str, Any]
Shows = Callable[[str, Schema], bool]  # whether a template shows all of a parameter, by its name

_MOST_INLINED = 256  # references in one tool, each of which may hold many more
_DEFINITIONS = ("$defs", "definitions")
_UNSHOWN = {"additionalProperties", "$schema"}  # and not missed, unless they hold a schema
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}


def shown(tools: Sequence[Tool], shows: Shows) -> list[Tool]:
    """With references inlined. A parameter that would lose more is spelled in the description."""
    return [{**tool, "function": _shown(tool["function"], shows)} for tool in checked_tools(tools)]


def says_only(schema: Schema, *keywords: str) -> bool:
    """Whether it has one type, and nothing of note besides these keywords."""
    said = {key for key, value in schema.items() if key not in _UNSHOWN or isinstance(value, dict)}
    return isinstance(schema.get("type"), str) and said <= {"type", *keywords}


def _shown(function: Mapping[str, Any], shows: Shows) -> dict[str, Any]:
    notes = [str(function.get("description") or "")]
    if not (root := function.get("parameters")):
        return {**function, "description": notes[0]}
    simplifier = _Simplifier(root)
    schema = simplifier.simplified(root, ())
    for name, inner in schema.get("properties", {}).items():
        if inner and not shows(name, inner):
            notes.append(f"The JSON Schema of {name} is {to_text(inner)}.")
    if any(key in schema for key in ("anyOf", "oneOf", "allOf", "$ref")):
        notes.append(f"The JSON Schema of the arguments is {to_text(schema)}.")
    if simplifier.incomplete:
        definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        notes += [f"References are to {to_text(definitions)}."] if definitions else []
    return {**function, "description": joined(*notes, gap=" "), "parameters": schema}


class _Simplifier:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._inlined = count()
        self.incomplete = False  # a reference is left, as one to itself must be

    def simplified(self, given: Any, within: tuple[str, ...]) -> Schema:
        """`within` has the references that are being inlined."""
        if not isinstance(given, dict):
            return {}
        schema = {key: value for key, value in given.items() if key not in _DEFINITIONS}
        schema.pop("title", None)
        if schema.get("default", "") is None:  # which pydantic gives every optional field
            del schema["default"]
        if isinstance(properties := schema.pop("properties", None), dict):
            schema["properties"] = {k: self.simplified(v, within) for k, v in properties.items()}
        for key in ("items", "additionalProperties"):
            if isinstance(schema.get(key), dict):
                schema[key] = self.simplified(schema[key], within)
        for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            if isinstance(schema.get(key), list):
                schema[key] = [self.simplified(each, within) for each in schema[key]]
        if isinstance(reference := schema.get("$ref"), str):
            is_new = reference.startswith("#/") and reference not in within
            target = pointed_at(self._root, reference) if is_new else None
            if target is not None and next(self._inlined) < _MOST_INLINED:
                del schema["$ref"]
                schema = self.simplified(target, (*within, reference)) | schema
            else:
                self.incomplete = True
        return _typed(_without_null(schema))


def _without_null(schema: Schema) -> Schema:
    """A choice of X or null becomes X with `nullable`, and a choice of one becomes that one."""
    if isinstance(types := schema.get("type"), list) and len(types) == 2 and "null" in types:
        schema = schema | {"type": types[types.index("null") - 1], "nullable": True}
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(options := schema.get(key), list):
            others = [option for option in options if option.get("type") != "null"]
            if len(others) == 1:
                rest = {name: value for name, value in schema.items() if name != key}
                schema = others[0] | rest | ({"nullable": True} if len(options) > 1 else {})
    return schema


def _typed(schema: Schema) -> Schema:
    """The templates look at nothing else until they know the type."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "properties" in schema:
        schema.setdefault("type", "object")
    if isinstance(values := schema.get("enum"), list):
        kinds = {_TYPES.get(type(value)) for value in values}
        if len(kinds) == 1 and None not in kinds:
            schema.setdefault("type", kinds.pop())
    return schema
