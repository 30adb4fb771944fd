"""Unfolds references and logic: a value meets some schemas if it meets one of their cases."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from chairlift.grammar.json_schema.document import Document, Schema
from chairlift.grammar.json_schema.negation import Own, breaches, exactly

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
_MAX_WAYS = 64  # in which one value's negations are followed. Past that they are left to validation
_MAX_SIBLINGS = 16  # branches of a union that are compared with each other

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
        if "enum" in part:
            listed = _scalars(part["enum"])
            values = listed if values is None else {v: None for v in values if v in listed}
            compound = {"array", "object"} & set(map(kind_of, part["enum"]))
            kinds &= compound | {kind for kind, _ in values}
        if values and ("enum" in part or Own.NOT_ENUM in part):
            lists = [*self.stated(Own.NOT_ENUM), part.get(Own.NOT_ENUM, ())]
            barred = _scalars(value for each in lists for value in each)
            values = {value: None for value in values if value not in barred}
            kinds &= {"array", "object", *(kind for kind, _ in values)}
        return Case((*self.parts, part), kinds, values)


@dataclass(frozen=True, eq=False)
class _Either:
    branches: list[Any]
    exclusive: bool = False
    discriminated: bool = False  # OpenAPI's keyword, which makes the tag a required key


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

    def cases(self, schemas: Iterable[Any]) -> Iterator[Case]:
        stack = [(Case(), list(schemas), 1)]
        while stack:
            case, pending, ways = stack.pop()
            case, pending = self._settled(case, pending)
            if case.kinds and not pending:
                yield case
            elif case.kinds:
                first, *rest = sorted(pending, key=lambda each: isinstance(each, _Not))
                if isinstance(first, _Not):
                    branches = self._breaches(case, first, _MAX_WAYS // ways)
                    ways *= len(branches)
                else:
                    branches = self._branches(first) if not rest or self._possible(case) else []
                self._document.spend(len(branches) * (1 + len(rest) // 8))
                stack += ((case, [branch, *rest], ways) for branch in reversed(branches))

    def siblings(self, case: Case, part: Schema) -> list[Schema]:
        """The parts of the other branches of its anyOf, as far as those can hold as well."""
        found: list[Schema] = []
        if len(branches := part.get("anyOf", ())) <= _MAX_SIBLINGS:
            for branch in branches:
                both = self._settled(case, [branch])[0]
                if len(both.parts) > len(case.parts) and self._possible(both):
                    found += both.parts[len(case.parts) :]
        return found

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

    def _branches(self, decision: _Either) -> list[Any]:
        if decision.exclusive and decision not in self._separated:
            self._separated[decision] = self._exclusive(decision)
        return self._separated.get(decision, decision.branches)

    def _breaches(self, case: Case, decision: _Not, most: int) -> list[Any]:
        if not self._possible(case, decision.schema):
            return [True]
        # An object is best told from another by a key that it would not have had anyway.
        known = case.names("properties") | case.names("required")
        invited = case.stated("additionalProperties") + case.stated("patternProperties")
        if any(case.stated("properties")) and case.kinds == {"object"} and not any(invited):
            for way in decision.breaches:
                match way:
                    case {"properties": dict(only)} if [*only.values()] == [False]:
                        if way.keys() == {"type", "properties"} and not only.keys() & known:
                            return [way]
        possible = []
        for way in decision.breaches:
            if self._possible(case, way):
                possible.append(way)
            if len(possible) > most:
                return [True]
        return possible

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
            yield _Either(part["oneOf"], exclusive=True, discriminated="discriminator" in part)
        if "not" in part:
            yield _Not(part["not"], list(breaches(part["not"], self._document)))
        if "if" in part:
            met = {"allOf": [part["if"], part.get("then", True)]}
            yield _Either([met, {"not": part["if"], "allOf": [part.get("else", True)]}])
        if compound := [v for v in part.get("enum", ()) if isinstance(v, list | dict)]:
            yield _Either([{Own.NOT_TYPE: ["array", "object"]}, *map(exactly, compound)])

    def _exclusive(self, union: _Either) -> list[Any]:
        """Branches of which no two can hold. Most unions are told apart by a constant or a tag."""
        branches = union.branches
        cases = [self._settled(Case(), [branch])[0] for branch in branches]
        if _distinct(cases):
            return branches
        for tag in cases[0].names("properties"):
            self._document.spend()
            if _distinct(self._settled(Case(), case.declared(tag))[0] for case in cases):
                present = {"type": "object", "required": [tag]}
                tagged = [{"allOf": [branch, present]} for branch in branches]
                if union.discriminated:
                    return tagged
                absent = {"properties": {tag: False}}
                untagged = [
                    branch
                    for branch, case in zip(branches, cases, strict=True)
                    if case.kinds != {"object"} or tag not in case.names("required")
                ]
                apart = self._apart(untagged) if len(untagged) <= _MAX_SIBLINGS else untagged
                return tagged + [{"allOf": [branch, absent]} for branch in apart]
        return self._apart(branches)

    def _apart(self, branches: list[Any]) -> list[Any]:
        self._document.spend(len(branches) ** 2)
        others = list(map(self._document.opposite, branches))
        return [{"allOf": [b, *others[:i], *others[i + 1 :]]} for i, b in enumerate(branches)]


def _distinct(cases: Iterable[Case]) -> bool:
    seen: set[Constant] = set()
    for case in cases:
        if case.values is None or case.kinds & {"array", "object"} or seen & case.values.keys():
            return False
        seen.update(case.values)
    return True
