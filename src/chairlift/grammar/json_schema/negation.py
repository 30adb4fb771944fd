"""The ways in which a value can break a schema. A way may take in too much, but none is missing."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import combinations
from typing import Any

from chairlift.grammar.json_schema.document import Document, Schema
from chairlift.grammar.json_schema.formats import FORMATS

_MAX_PAIRED = 8  # branches of a oneOf, of which any two may hold together


class Own(Enum):
    """Keywords that JSON Schema lacks. No user's key can be one of these."""

    NOT_TYPE = auto()
    NOT_ENUM = auto()  # of scalars
    NOT_PATTERN = auto()
    NOT_MULTIPLE = auto()
    STRAY_KEY = auto()  # there is a key besides these names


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
    rules = document.keywords(schema)
    for key, (kind, opposite, step) in _OPPOSITES.items():
        if key in rules and (not step or rules[key] + step >= 0):
            yield {"type": kind, opposite: rules[key] + step}
    for ways in (_of_scalars, _of_objects, _of_arrays, _of_logic):
        yield from ways(rules, document)


def exactly(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": list(value)}


def _of_scalars(rules: Schema, document: Document) -> Iterator[Schema]:
    if "type" in rules:
        yield {Own.NOT_TYPE: rules["type"]}
    if "enum" in rules:
        compound = [value for value in rules["enum"] if isinstance(value, list | dict)]
        scalars = [value for value in rules["enum"] if not isinstance(value, list | dict)]
        yield {Own.NOT_ENUM: scalars, "allOf": [{"not": exactly(value)} for value in compound]}
    if "pattern" in rules:
        yield {"type": "string", Own.NOT_PATTERN: rules["pattern"]}
    if "format" in rules:
        yield {"type": "string", Own.NOT_PATTERN: FORMATS[rules["format"]]}
    if "multipleOf" in rules:
        yield {"type": "number", Own.NOT_MULTIPLE: rules["multipleOf"]}


def _of_objects(rules: Schema, document: Document) -> Iterator[Schema]:
    for name, inner in rules.get("properties", {}).items():
        broken = {name: document.opposite(inner)}
        yield {"type": "object", "required": [name], "properties": broken}
    for name in rules.get("required", ()):
        yield {"type": "object", "properties": {name: False}}
    if rules.get("patternProperties") or _forbids(rules, "propertyNames"):
        yield {"type": "object", Own.STRAY_KEY: ()}
    elif _forbids(rules, "additionalProperties", "unevaluatedProperties"):
        yield {"type": "object", Own.STRAY_KEY: tuple(rules.get("properties", ()))}


def _of_arrays(rules: Schema, document: Document) -> Iterator[Schema]:
    leading = rules.get("prefixItems", ())
    for index, inner in enumerate(leading):
        document.spend(index)
        broken = [*[True] * index, document.opposite(inner)]
        yield {"type": "array", "minItems": index + 1, "prefixItems": broken}
    for key in ("items", "unevaluatedItems"):
        if _forbids(rules, key):
            stray = document.opposite(rules[key])
            yield {"type": "array", "minItems": len(leading) + 1, "contains": stray}
    if "contains" in rules:
        counted = {"type": "array", "contains": rules["contains"]}
        if least := rules.get("minContains", 1):
            yield counted | {"minContains": 0, "maxContains": least - 1}
        if "maxContains" in rules:
            yield counted | {"minContains": rules["maxContains"] + 1}
    if rules.get("uniqueItems"):
        yield {"type": "array", "minItems": 2}


def _of_logic(rules: Schema, document: Document) -> Iterator[Any]:
    opposite = document.opposite
    if "$ref" in rules:
        yield opposite(document.follow(rules["$ref"]))
    yield from map(opposite, rules.get("allOf", ()))
    for key in ("anyOf", "oneOf"):
        if key in rules:
            yield {"allOf": list(map(opposite, rules[key]))}
    if len(branches := rules.get("oneOf", ())) > _MAX_PAIRED:
        yield {"anyOf": branches}
    else:
        yield from ({"allOf": list(pair)} for pair in combinations(branches, 2))
    if "not" in rules:
        yield rules["not"]
    if "if" in rules:
        yield {"allOf": [rules["if"], opposite(rules.get("then", True))]}
        yield {"allOf": [opposite(rules["if"]), opposite(rules.get("else", True))]}


def _forbids(rules: Schema, *keys: str) -> bool:
    return any(rules.get(key, True) not in (True, {}) for key in keys)
