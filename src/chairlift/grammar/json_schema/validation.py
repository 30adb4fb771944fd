"""Checks a finished answer against its schema, since a grammar may allow a little more."""

import json
import time
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from functools import cache, cached_property
from typing import Any

from chairlift.errors import brief
from chairlift.grammar.json_schema.document import Budget, Document, Schema
from chairlift.grammar.json_schema.errors import Refused
from chairlift.grammar.json_schema.formats import FORMATS, LONGEST_OF
from chairlift.grammar.json_schema.matching import found
from chairlift.grammar.json_schema.values import exact, identity

MAX_SECONDS = 2  # of processor time, and as much again for each `_CHARACTERS` of the answer
_CHARACTERS = 5000

_ONE = {"not", "if", "then", "else", "items", "contains", "propertyNames"}
_ONE |= {"additionalProperties", "unevaluatedProperties", "unevaluatedItems"}
_SEVERAL = {"allOf", "anyOf", "oneOf", "prefixItems"}


def violation(schema: Any, text: str) -> str | None:
    """The rule that this JSON text breaks, and where. None if it is valid.

    What cannot be checked in time is not known to be valid, and counts as a violation.
    """
    keys: set[str] = set()

    def noted(members: dict[str, Any]) -> dict[str, Any]:
        keys.update(members)
        return members

    try:
        value = json.loads(text, object_hook=noted)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON: {error}"
    linker = _Linker(schema, keys, MAX_SECONDS * (1 + len(text) / _CHARACTERS))
    try:
        first = next(_validator()(linker.linked(schema)).iter_errors(value), None)
    except Refused as error:
        return f"it cannot be checked: {error}"
    except RecursionError:
        return "it cannot be checked: it is nested too deeply, or the schema refers only to itself"
    if first is None:
        return None
    cause = _cause(first)
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in cause.absolute_path)
    path = f"${''.join(steps)}"
    path = path if path.isprintable() and len(path) < 200 else brief(path)
    return f"at {path}, {brief(cause.instance)} breaks {_rule(cause)}"


def _cause(error: Any) -> Any:
    """In a union, the fault of the one branch whose type and tags the value has."""
    others = {e.relative_schema_path[0] for e in error.context if e.validator == "type"}
    faults = [e for e in error.context if e.relative_schema_path[0] not in others]
    meant = {e.relative_schema_path[0] for e in faults}
    return _cause(faults[0]) if len(meant) == 1 else error


def _rule(error: Any) -> str:
    if error.validator is None:
        return "a schema that allows nothing"
    if error.validator in ("required", "uniqueItems", "additionalProperties"):
        return f"{error.validator} ({error.message[:100]})"
    if error.validator in _ONE | _SEVERAL:
        return str(error.validator)
    stated = error.validator_value
    return f"{error.validator} {brief(list(stated) if error.validator == 'enum' else stated)}"


class _Linked(dict[str, Any]):
    """A schema with Python's references in place of `$ref`, so that nothing can be fetched.

    It is filled in when the validator first reads it: an answer uses little of a large schema.
    """

    def __init__(self, linker: "_Linker", schema: Schema) -> None:
        self._linker = linker
        self._schema = schema
        self._rules: dict[str, Any] | None = None

    def filled(self) -> dict[str, Any]:
        self._linker.check_time()
        if self._rules is None:
            self._rules = self._linker.keywords(self._schema)
            self.update(self._rules)
        return self._rules

    def items(self) -> Any:
        return self.filled().items()

    def get(self, key: str, default: Any = None) -> Any:
        return self.filled().get(key, default)

    def __contains__(self, key: object) -> bool:
        return key in self.filled()

    def __repr__(self) -> str:
        return "a schema"  # jsonschema quotes it in messages, and it may have cycles


class _Listed(list[Any]):
    """An `enum`, in which a value is found at once."""

    @cached_property
    def _identities(self) -> frozenset[Hashable]:
        return frozenset(map(identity, self))

    def __contains__(self, value: object) -> bool:
        return identity(value) in self._identities


class _Linker:
    """Gives jsonschema the schema as the grammar reads it, whichever draft it was written in."""

    def __init__(self, root: Any, keys: set[str], seconds: float) -> None:
        self._document = Document(root, Budget())
        self._keys = keys
        self._deadline = time.thread_time() + seconds
        self._known: dict[int, _Linked] = {}

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise Refused("the schema takes too long to check")

    def linked(self, schema: Any) -> Any:
        if isinstance(schema, bool):
            return schema
        if id(schema) not in self._known:
            self._known[id(schema)] = _Linked(self, schema)
        return self._known[id(schema)]

    def keywords(self, schema: Schema) -> dict[str, Any]:
        rules = dict(self._document.keywords(schema))
        if "enum" in rules:
            rules["enum"] = _Listed(rules["enum"])
        if "$ref" in rules:
            rules["allOf"] = [self._document.follow(rules.pop("$ref")), *rules.get("allOf", ())]
        rules |= {key: self.linked(rules[key]) for key in _ONE & rules.keys()}
        rules |= {key: list(map(self.linked, rules[key])) for key in _SEVERAL & rules.keys()}
        named = {
            name: self.linked(inner)
            for name, inner in rules.get("properties", {}).items()
            if name in self._keys
        }
        # jsonschema would match these with Python's re, which has another syntax and no time limit.
        for pattern, inner in rules.pop("patternProperties", {}).items():
            for key in self._keys:
                self.check_time()
                if found(pattern, key):
                    named[key] = {"allOf": [named.get(key, True), self.linked(inner)]}
        return rules | {"properties": named}


def _ruled_out(schema: Any, value: Any, depth: int = 4) -> bool:
    """By a constant or a tag. That spares jsonschema most branches of a large union."""
    if not isinstance(schema, _Linked) or not depth:
        return False
    rules = schema.filled()
    if "enum" in rules and value not in rules["enum"]:
        return True
    if isinstance(value, dict):
        for name, inner in rules["properties"].items():
            if name in value and _ruled_out(inner, value[name], min(depth - 1, 2)):
                return True
    return any(_ruled_out(inner, value, depth - 1) for inner in rules.get("allOf", ()))


def _has_format(name: str, text: str) -> bool:
    return len(text) <= LONGEST_OF.get(name, len(text)) and found(FORMATS[name], text)


def _is_multiple(step: int | float, number: int | float) -> bool:
    """In decimals 0.3 is a multiple of 0.1, and a long number may be one only as a float."""
    return any(each % exact(step) == 0 for each in (exact(number), Fraction(number)))


@cache
def _validator() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def rule(kind: str, holds: Callable[[Any, Any], bool]) -> Callable[..., Iterator[Exception]]:
        def check(validator: Any, stated: Any, value: Any, _: Any) -> Iterator[Exception]:
            if validator.is_type(value, kind) and not holds(stated, value):
                yield ValidationError("")

        return check

    def unique(_: Any, stated: bool, value: Any, __: Any) -> Iterator[Exception]:
        """jsonschema's own takes quadratic time, and misses a repeat among [1], [true], [1]."""
        seen = set()
        for item in value if stated and isinstance(value, list) else ():
            if (key := identity(item)) in seen:
                yield ValidationError(f"{brief(item)} comes twice")
            seen.add(key)

    def listed(_: Any, values: _Listed, value: Any, __: Any) -> Iterator[Exception]:
        if value not in values:
            yield ValidationError("")

    def union(keyword: str) -> Callable[..., Iterator[Exception]]:
        def check(validator: Any, branches: list[Any], value: Any, schema: Any) -> Any:
            left = [branch for branch in branches if not _ruled_out(branch, value)]
            return Draft202012Validator.VALIDATORS[keyword](validator, left, value, schema)

        return check

    ours = {
        "enum": listed,
        "anyOf": union("anyOf"),
        "oneOf": union("oneOf"),
        "pattern": rule("string", found),
        "format": rule("string", _has_format),
        "multipleOf": rule("number", _is_multiple),
        "uniqueItems": unique,
    }
    return validators.extend(Draft202012Validator, ours)
