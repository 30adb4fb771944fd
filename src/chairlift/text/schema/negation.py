"""The ways in which a value can break a schema. Leaving one out only narrows."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from chairlift.text.schema.document import Document


class Own(Enum):
    """Keywords that JSON Schema lacks. No user's key can be one of these."""

    NOT_TYPE = auto()
    NOT_ENUM = auto()
    NOT_PATTERN = auto()


_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}


def breaches(schema: Any, document: Document) -> Iterator[Any]:
    if isinstance(schema, bool):
        yield not schema
        return
    own = document.keywords(schema)
    if "enum" in own:
        yield {Own.NOT_ENUM: own["enum"]}
    for name, inner in own.get("properties", {}).items():
        yield {"type": "object", "required": [name], "properties": {name: {"not": inner}}}
    for name in own.get("required", ()):
        yield {"type": "object", "properties": {name: False}}
    for key, (kind, opposite, step) in _OPPOSITES.items():
        if key in own and (not step or own[key] + step >= 0):
            yield {"type": kind, opposite: own[key] + step}
    if "pattern" in own:
        yield {"type": "string", Own.NOT_PATTERN: own["pattern"]}
    for index, inner in enumerate([*own.get("prefixItems", ()), own.get("items", True)]):
        if inner is not True:
            document.spend(index)
            leading = [*[True] * index, {"not": inner}]
            yield {"type": "array", "minItems": index + 1, "prefixItems": leading}
    if "contains" in own and own.get("minContains", 1):
        yield {"type": "array", "items": {"not": own["contains"]}}
    if "type" in own:
        yield {Own.NOT_TYPE: own["type"]}
    if "$ref" in own:
        yield {"not": document.follow(own["$ref"])}
    yield from ({"not": inner} for inner in own.get("allOf", ()))
    for key in ("anyOf", "oneOf"):
        if key in own:
            yield {"allOf": [{"not": inner} for inner in own[key]]}
    if "not" in own:
        yield own["not"]
    if "if" in own:
        yield {"allOf": [own["if"]], "not": own.get("then", True)}
        yield {"allOf": [{"not": own["if"]}], "not": own.get("else", True)}
