"""A schema as a document: well-formed keywords, references, and a limit on the work it causes."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from chairlift.errors import brief
from chairlift.grammar.json_schema.errors import Refused
from chairlift.grammar.json_schema.formats import FORMATS, INTEGER_FORMATS
from chairlift.grammar.json_schema.values import pointed_at

MAX_STEPS = 100_000  # references can double the work at every level
MAX_REFERENCE = 4096  # characters

_ROOT = "file:///"  # stands in for the address of a document that has none

Schema = dict[Any, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


class Reference(NamedTuple):
    text: str
    base: str  # the `$id` under which it stands


def _of(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _each(container: type, *types: type) -> Callable[[Any], bool]:
    def check(value: Any) -> bool:
        members = value.values() if isinstance(value, dict) else value
        return type(value) is container and all(map(_of(*types), members))

    return check


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: all(t in TYPES for t in (value if type(value) is list else [value])),
    "const": lambda value: True,
    "enum": _of(list),
    "required": _each(list, str),
    "uniqueItems": _of(bool),
    "nullable discriminator": lambda value: True,
    "$ref": _of(str, Reference),
    "$dynamicRef $recursiveRef pattern format": _of(str),
    "allOf anyOf oneOf prefixItems": _each(list, dict, bool),
    "not if then else contains propertyNames additionalItems unevaluatedItems": _of(dict, bool),
    "additionalProperties unevaluatedProperties": _of(dict, bool),
    "items": lambda value: _of(dict, bool)(value) or _each(list, dict, bool)(value),
    "properties patternProperties dependentSchemas": _each(dict, dict, bool),
    "dependencies dependentRequired": _each(dict, dict, bool, list),
    "minimum maximum": _of(int, float),
    "exclusiveMinimum exclusiveMaximum": _of(int, float, bool),
    "multipleOf": lambda value: type(value) in (int, float) and value > 0,
    "minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties": (
        lambda value: type(value) in (int, float) and value >= 0 and value % 1 == 0
    ),
}
_KEYWORDS = {name: check for names, check in _CHECKS.items() for name in names.split()}


class Budget:
    """The work that one request's schemas may cause."""

    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise Refused(f"it is too large: the limit is {MAX_STEPS:,} steps of unfolding")


class Document:
    def __init__(self, root: Any, budget: Budget) -> None:
        self.root = root
        self.spend = budget.spend
        self._read: dict[int, tuple[Schema, Schema]] = {}
        self._opposites: dict[int, Schema] = {}

    def keywords(self, schema: Schema) -> Schema:
        """Those that forbid something, as the 2020 draft writes them. One schema gives one dict."""
        if id(schema) not in self._read:
            self.spend(len(schema))
            rules = _checked(schema)
            if isinstance(text := rules.get("$ref"), str):
                rules["$ref"] = Reference(text, self._index.bases.get(id(schema), _ROOT))
            self._read[id(schema)] = schema, _modern(rules)  # which keeps its id taken
        return self._read[id(schema)][1]

    def opposite(self, schema: Any) -> Schema:
        """Made once, so that recursion comes back to the same ids."""
        return self._opposites.setdefault(id(schema), {"not": schema})

    def follow(self, reference: Reference) -> Any:
        """From its own `$id`, or else from the root, as generators that nest schemas mean it."""
        text, named = reference.text, self._index.named
        if len(text) > MAX_REFERENCE:
            raise Refused(f"the $ref {brief(text)} has over {MAX_REFERENCE:,} characters")
        address, _, fragment = text.partition("#")
        anchor, slash, steps = unquote(fragment).partition("/")
        for base in (reference.base, self._index.bases[id(self.root)], _ROOT):
            found = pointed_at(named.get((_joined(base, address), anchor)), slash + steps)
            if isinstance(found, dict | bool):
                return found
        raise Refused(f"the $ref {brief(text)} leads to nothing in this schema")

    @cached_property
    def _index(self) -> "_Index":
        index = _Index({}, {(_ROOT, ""): self.root})
        parts = [(self.root, _ROOT)]
        for part, base in parts:
            if isinstance(part, dict):
                names = [part.get("$anchor"), part.get("$dynamicAnchor")]
                if isinstance(stated := part.get("$id"), str):
                    self.spend(1 + (len(base) + len(stated)) // 100)
                    address, _, anchor = stated.partition("#")
                    base = _joined(base, address)
                    names.append(anchor)
                for name in (name for name in names if isinstance(name, str)):
                    index.named.setdefault((base, name), part)
                    index.named.setdefault((_ROOT, name), part)
                index.bases[id(part)] = base
            inner = part.values() if isinstance(part, dict) else part
            parts += ((each, base) for each in inner if isinstance(each, dict | list))
        return index


class _Index(NamedTuple):
    bases: dict[int, str]  # by a schema's id
    named: dict[tuple[str, str], Schema]  # by address and anchor


def _joined(base: str, address: str) -> str:
    with suppress(ValueError):
        return urljoin(base, address)
    return address


def _checked(schema: Schema) -> Schema:
    """Go writes null for what is unset, and draft 3 marks a property itself as `required`."""
    known = {}
    for key, value in schema.items():
        unset = (value is None and key != "const") or (key == "required" and type(value) is bool)
        if key in _KEYWORDS and not unset and not _KEYWORDS[key](value):
            raise Refused(f"{key} cannot be {brief(value)}")
        if (key in _KEYWORDS and not unset) or not isinstance(key, str):
            known[key] = value
    return known


def _modern(rules: Schema) -> Schema:
    if rules.pop("nullable", None) is True:  # generators put it beside `enum` and `$ref` too
        return {"anyOf": [rules, {"type": "null"}]}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if type(rules.get(exclusive)) is bool and rules.pop(exclusive) and bound in rules:
            rules[exclusive] = rules.pop(bound)
    rest = rules.pop("additionalItems", True)
    if isinstance(rules.get("items"), list):
        rules["prefixItems"], rules["items"] = rules["items"], rest
    if isinstance(rules.get("type"), str):
        rules["type"] = [rules["type"]]
    also: list[Schema] = []
    if "const" in rules:
        listed = rules.pop("enum", None)
        rules["enum"] = [rules.pop("const")]
        if listed is not None:
            also.append({"enum": listed})
    form = rules.pop("format", "")
    if "enum" not in rules:  # whoever lists a value knows its format best
        if form in FORMATS:
            rules["format"] = form
        elif form in INTEGER_FORMATS:
            also.append(INTEGER_FORMATS[form])
    for key in ("$dynamicRef", "$recursiveRef"):
        if key in rules:
            also.append({"$ref": rules.pop(key)})
    for key in ("dependencies", "dependentRequired", "dependentSchemas"):
        for name, need in rules.pop(key, {}).items():
            need = {"required": need} if isinstance(need, list) else need
            also.append({"if": {"type": "object", "required": [name]}, "then": need})
    if also:
        rules["allOf"] = [*rules.get("allOf", ()), *also]
    return rules
