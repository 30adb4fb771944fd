"""Unfolds references and logic: a value meets some schemas if it meets one of their cases."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from chairlift.text.schema.document import Document, Schema
from chairlift.text.schema.negation import Own, breaches

_KIND_OF: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "fraction",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_FORESIGHT = 2  # levels of required properties in which a contradiction is looked for
_MAX_BREACHES = 8

Constant = tuple[str, Any]  # with its kind, since Python takes True for 1


def kind_of(value: Any) -> str:
    return "integer" if type(value) is float and value.is_integer() else _KIND_OF[type(value)]


def _kinds(types: Iterable[str]) -> set[str]:
    return {k for name in types for k in (("integer", "fraction") if name == "number" else (name,))}


def _scalars(values: Iterable[Any]) -> dict[Constant, None]:
    return dict.fromkeys((kind_of(v), v) for v in values if not isinstance(v, list | dict))


@dataclass(frozen=True)
class Case:
    """Schemas that all hold, and whose logic has been decided."""

    parts: tuple[Schema, ...] = ()
    kinds: frozenset[str] = frozenset(_KIND_OF.values())
    values: dict[Constant, None] | None = None  # the only scalars allowed, in order

    def stated(self, keyword: Any) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def least(self, keyword: str) -> int:
        return int(max(self.stated(keyword), default=0))

    def most(self, keyword: str) -> int | None:
        return int(min(stated)) if (stated := self.stated(keyword)) else None

    def names(self, keyword: str) -> dict[str, None]:
        return dict.fromkeys(name for names in self.stated(keyword) for name in names)

    def declared(self, name: str) -> list[Any]:
        return [each[name] for each in self.stated("properties") if name in each]

    def meeting(self, part: Schema) -> "Case":
        kinds, values = self.kinds, self.values
        if "type" in part:
            kinds &= _kinds(part["type"])
        kinds -= _kinds(part.get(Own.NOT_TYPE, ()))
        kinds -= {"array", "object"} & set(map(kind_of, part.get(Own.NOT_ENUM, ())))
        if "enum" in part:
            listed = _scalars(part["enum"])
            values = listed if values is None else {v: None for v in values if v in listed}
            compound = {"array", "object"} & set(map(kind_of, part["enum"]))
            kinds &= compound | {kind for kind, _ in values}
        if values and Own.NOT_ENUM in part:
            barred = _scalars(part[Own.NOT_ENUM])
            values = {value: None for value in values if value not in barred}
            kinds &= {"array", "object", *(kind for kind, _ in values)}
        return Case((*self.parts, part), kinds, values)


@dataclass(frozen=True, eq=False)
class _Either:
    branches: list[Any]
    exclusive: bool = False


@dataclass(frozen=True, eq=False)
class _Not:
    schema: Any
    breaches: list[Any]


class Unfolder:
    """What it derives from a schema is made once, so that recursion comes back to the same ids."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._implied: dict[int, list[Any]] = {}
        self._separated: dict[_Either, list[Any]] = {}
        self._level = 0

    def cases(self, schemas: Iterable[Any], start: Case | None = None) -> Iterator[Case]:
        stack = [(start or Case(), list(schemas))]
        while stack:
            case, pending = stack.pop()
            case, pending = self._settled(case, pending)
            if case.kinds and not pending:
                yield case
            elif case.kinds:
                first, *rest = sorted(pending, key=lambda each: isinstance(each, _Not))
                branches = self._branches(case, first, last=not rest)
                self._document.spend(len(branches) * (1 + len(rest) // 8))
                stack += ((case, [branch, *rest]) for branch in reversed(branches))

    def _settled(self, case: Case, pending: list[Any]) -> tuple[Case, list[Any]]:
        """Takes in all that needs no decision, and returns the decisions."""
        decisions, pending = [], pending[::-1]
        while pending and case.kinds:
            if isinstance(schema := pending.pop(), _Either | _Not):
                decisions.append(schema)
            elif schema is False:
                case = replace(case, kinds=frozenset())
            elif schema is not True:
                part = self._document.keywords(schema)
                listed = len(part.get("enum", ())) + len(case.values or ())
                self._document.spend(1 + (len(case.parts) + listed) // 8)
                if all(part is not known for known in case.parts):
                    case = case.meeting(part)
                    pending += reversed(self._implications(part))
        return case, decisions

    def _branches(self, case: Case, decision: _Either | _Not, last: bool) -> list[Any]:
        if isinstance(decision, _Either):
            if decision.exclusive and decision not in self._separated:
                self._separated[decision] = self._exclusive(decision.branches)
            branches = self._separated.get(decision, decision.branches)
            return branches if last or self._possible(case) else []
        if not self._possible(case, decision.schema):
            return [True]
        # An object is best told from another by a key that it would not have had anyway.
        known = case.names("properties") | case.names("required")
        if known and case.kinds == {"object"}:
            for way in decision.breaches:
                match way:
                    case {"properties": dict(only)} if [*only.values()] == [False]:
                        if way.keys() == {"type", "properties"} and not only.keys() & known:
                            return [way]
        possible = (way for way in decision.breaches if self._possible(case, way))
        return list(islice(possible, _MAX_BREACHES if last else 1))

    def _possible(self, case: Case, *schemas: Any) -> bool:
        """False only where no value can meet them all. Decisions are not looked into."""
        case = self._settled(case, list(schemas))[0]
        if case.kinds != {"object"} or self._level >= _FORESIGHT:
            return bool(case.kinds)
        self._level += 1
        try:
            return all(
                self._allows(case.declared(name), case, name) for name in case.names("required")
            )
        finally:
            self._level -= 1

    def _allows(self, schemas: list[Any], case: Case, name: str) -> bool:
        for part in case.parts:
            closed = part.get("additionalProperties") is False and "patternProperties" not in part
            if closed and name not in part.get("properties", ()):
                return False
        inner, decisions = self._settled(Case(), schemas)
        ways = (d.breaches for d in decisions if isinstance(d, _Not))
        return self._possible(inner) and all(
            any(self._settled(inner, [way])[0].kinds for way in each) for each in ways
        )

    def _implications(self, part: Schema) -> list[Any]:
        if id(part) not in self._implied:
            self._implied[id(part)] = list(self._derive(part))
        return self._implied[id(part)]

    def _derive(self, part: Schema) -> Iterator[Any]:
        if "$ref" in part:
            yield self._document.follow(part["$ref"])
        yield from part.get("allOf", ())
        if "anyOf" in part:
            yield _Either(part["anyOf"])
        if "oneOf" in part:
            yield _Either(part["oneOf"], exclusive=True)
        if "not" in part:
            yield _Not(part["not"], list(breaches(part["not"], self._document)))
        if "if" in part:
            met = {"allOf": [part["if"], part.get("then", True)]}
            yield _Either([met, {"not": part["if"], "allOf": [part.get("else", True)]}])
        if compound := [v for v in part.get("enum", ()) if isinstance(v, list | dict)]:
            yield _Either([{Own.NOT_TYPE: ["array", "object"]}, *map(_exactly, compound)])

    def _exclusive(self, branches: list[Any]) -> list[Any]:
        """Branches of which no two can hold. Most unions are told apart by a constant or a tag."""
        cases = [self._settled(Case(), [branch])[0] for branch in branches]
        if _distinct(cases):
            return branches
        for tag in cases[0].names("properties"):
            self._document.spend()
            if _distinct(self._settled(Case(), case.declared(tag))[0] for case in cases):
                present = {"type": "object", "required": [tag]}
                return [{"allOf": [branch, present]} for branch in branches]
        self._document.spend(len(branches) ** 2)
        others = [{"not": branch} for branch in branches]
        return [{"allOf": [b, *others[:i], *others[i + 1 :]]} for i, b in enumerate(branches)]


def _distinct(cases: Iterable[Case]) -> bool:
    seen: set[Constant] = set()
    for case in cases:
        if case.values is None or case.kinds & {"array", "object"} or seen & case.values.keys():
            return False
        seen.update(case.values)
    return True


def _exactly(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": list(value)}
