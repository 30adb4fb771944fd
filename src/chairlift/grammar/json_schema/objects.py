"""The objects that a case allows."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from chairlift.grammar.json_schema.cases import Case
from chairlift.grammar.json_schema.document import Schema
from chairlift.grammar.json_schema.graph import Graph, check_count
from chairlift.grammar.json_schema.matching import found
from chairlift.grammar.json_schema.negation import Own
from chairlift.grammar.json_schema.scalars import Search, admits, constants
from chairlift.grammar.json_schema.shapes import Entry, Members
from chairlift.grammar.json_schema.strings import Strings

_PATTERN_STEPS = 20  # what asking the lexer counts as
_MAX_CROSSED = 4  # patterns, of which a key may match any. With more, it is held to one of them
_MAX_STRAYS = 16
_REST = {"additionalProperties", "unevaluatedProperties"}
_STRING = {"type": "string"}


class Objects:
    def __init__(self, graph: Graph, strings: Strings, case: Case, path: str) -> None:
        self._graph = graph
        self._strings = strings
        self._case = case
        self._path = path
        self._spend = graph.document.spend
        self._parts = [  # each with those that may evaluate a key before it
            (part, graph.within(case, part, "unevaluatedProperties")) for part in case.parts
        ]

    def shapes(self) -> Iterator[Members]:
        case, node = self._case, self._graph.node
        siblings = [
            each for part in case.parts for each in self._graph.unfolder.siblings(case, part)
        ]
        named = Case((*case.parts, *siblings))
        required = case.names("required")
        names = case.names("properties") | required | named.names("properties")
        keys = list(self._graph.unfolder.cases([_STRING, *case.stated("propertyNames")]))
        self._spend(len(keys) * len(names))
        shut = self._shut(list(names))
        names |= {name: None for key in keys if key.values for name in constants(key)}
        check_count(len(names), "properties")
        self._spend(len(names) * len(case.parts) // 4)

        entries = []
        for name in names:
            schemas = self._declared(name) if any(admits(key, name) for key in keys) else [False]
            entries.append(Entry(node(schemas, f"{self._path}.{name}"), name, name in required))
        others = [
            Entry(node(schemas, f"{self._path}.*"), text)
            for marks, schemas in self._undeclared(list(named.names("patternProperties")), shut)
            for key in keys
            if key.values is None
            for text in self._strings.of(key, marks, list(names))
        ]
        least, most = case.least("minProperties"), case.most("maxProperties")
        yield from self._with_strays(Members(True, entries, others, least, most))

    def _shut(self, names: list[str]) -> bool:
        """An object that names its keys gets no others unless it asks, or a model would ramble."""
        case = self._case
        invited = case.stated("additionalProperties") + case.stated("unevaluatedProperties")
        patterned = any(case.stated("patternProperties"))
        possible = [name for name in names if False not in case.declared(name)]
        enough = patterned or len(possible) >= case.least("minProperties")
        enough &= all(set(possible) - set(each) for each in case.stated(Own.STRAY_KEY))
        return (patterned or bool(possible)) and enough and all(each is False for each in invited)

    def _with_strays(self, shape: Members) -> Iterator[Members]:
        """Where it must have a key besides some names, a shape for each key that would do."""
        for usual in self._case.stated(Own.STRAY_KEY):
            strays = [entry for entry in shape.entries if entry.key not in usual]
            if any(entry.required for entry in strays):
                continue
            if shape.others or len(strays) > _MAX_STRAYS:
                needed = sum(entry.required for entry in shape.entries)
                yield shape._replace(least=max(shape.least, needed + 1))
                return
            for stray in strays:
                entries = [e._replace(required=True) if e is stray else e for e in shape.entries]
                yield shape._replace(entries=entries)
            return
        yield shape

    def _declared(self, name: str) -> list[Any]:
        parts = (each for part, inner in self._parts for each in (part, *inner))
        matched = set()
        for pattern in (pattern for part in parts for pattern in part.get("patternProperties", ())):
            self._spend()
            if found(pattern, name):
                matched.add(pattern)
        return self._asked(name, matched)

    def _undeclared(
        self, patterns: list[str], shut: bool
    ) -> Iterator[tuple[list[Search], list[Any]]]:
        """What other keys are like, and their values: by the patterns that a key matches."""
        self._spend(len(patterns) * (len(patterns) + _PATTERN_STEPS))
        if len(patterns) <= _MAX_CROSSED:
            choices = product((False, True), repeat=len(patterns))
            kinds = [list(zip(patterns, negated, strict=True)) for negated in choices]
        else:
            kinds = [*([(p, False)] for p in patterns), [(p, True) for p in patterns]]
        for marks in kinds:
            matched = {pattern for pattern, negated in marks if not negated}
            schemas = self._asked(None, matched, set(patterns) - {p for p, _ in marks})
            if (matched or not shut) and not any(schema is False for schema in schemas):
                yield marks, schemas

    def _asked(
        self, name: str | None, matched: set[str], unknown: set[str] | None = None
    ) -> list[Any]:
        """What the parts ask of the value under a key that matches these patterns."""
        perhaps = matched | (unknown or set())

        def evaluates(part: Schema) -> bool:
            patterns = part.get("patternProperties", ())
            return name in part.get("properties", ()) or not perhaps.isdisjoint(patterns)

        schemas = []
        for part, inner in self._parts:
            if name in part.get("properties", ()):
                schemas.append(part["properties"][name])
            schemas += [s for p, s in part.get("patternProperties", {}).items() if p in matched]
            if evaluates(part):
                continue
            if "additionalProperties" in part:
                schemas.append(part["additionalProperties"])
            elif not any(evaluates(each) or _REST & each.keys() for each in inner):
                schemas.append(part.get("unevaluatedProperties", True))
        return schemas
