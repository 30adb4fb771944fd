"""A JSON Schema as a list of alternatives, each of one type."""

from collections.abc import Iterator, Mapping
from typing import Any

from chairlift.text.tools.definitions import Schema

MAX_ALTERNATIVES = 1024  # references can go round in a circle, or double at every step

_NUMBER = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _NUMBER,
    "number": _NUMBER,
    "boolean": (),
    "null": (),
    "array": (
        *("items", "minItems", "maxItems", "prefixItems", "uniqueItems", "contains"),
        "unevaluatedItems",
    ),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependencies", "dependentRequired"),
        *("dependentSchemas", "unevaluatedProperties"),
    ),
}
_COMMON = ("enum", "const", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if")
_CONSTRAINTS = {"type", *_COMMON}.union(*_KEYWORDS.values())
_TYPES: dict[type, tuple[str, ...]] = {
    str: ("string",),
    int: ("integer", "number"),
    float: ("number",),
    bool: ("boolean",),
    type(None): ("null",),
    list: ("array",),
    dict: ("object",),
}


def alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """Each has only the keywords that bear on its type. What cannot be unfolded stays in them."""
    pending = [schema]
    for _ in range(MAX_ALTERNATIVES):
        if not 0 < len(pending) <= MAX_ALTERNATIVES:
            break
        if (part := pending.pop()) is not False:
            own = _constraints(part)
            if (unfolded := _unfolded(own, root)) is None:
                yield from _by_type(own)
            else:
                pending += reversed(unfolded)
    if pending:
        yield from _by_type({"anyOf": pending})


def admits(alternative: Schema, value: Any) -> bool:
    """By its type and its list of values alone."""
    typed = alternative["type"] in _TYPES.get(type(value), ())
    return typed and value in alternative.get("enum", [value])


def _constraints(schema: Any) -> dict[str, Any]:
    given = schema.items() if isinstance(schema, Mapping) else ()
    return {key: value for key, value in given if key in _CONSTRAINTS}


def _unfolded(schema: dict[str, Any], root: Schema) -> list[Any] | None:
    match schema:
        case {"$ref": str(path), **rest} if (target := follow(path, root)) is not None:
            parts = [target]
        case {"allOf": [only], **rest}:
            parts = [only]
        case {"const": value, **rest}:
            parts = [{"enum": [value]}]
        case {"anyOf": list(parts), **rest}:
            pass
        case {"oneOf": list(parts), **rest}:
            rest["oneOf"] = None  # that no two of them hold is still to be enforced
        case _:
            return None
    parts = [_constraints(part) for part in parts if part is not False]
    clash = any(part[key] != rest[key] for part in parts for key in part.keys() & rest.keys())
    return None if clash else [rest | part for part in parts]


def follow(path: str, root: Schema) -> Any:
    start, *steps = path.split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def _by_type(schema: Schema) -> Iterator[Schema]:
    stated = schema.get("type", list(_KEYWORDS))
    for kind, keywords in _KEYWORDS.items():
        if kind in (stated if isinstance(stated, list) else [stated]):
            own = {key: schema[key] for key in (*keywords, *_COMMON) if key in schema}
            if isinstance(listed := own.get("enum"), list):
                own["enum"] = [value for value in listed if admits({"type": kind}, value)]
            if own.get("enum") != []:
                yield {"type": kind, **own}
