"""Gives each value that a schema describes its shapes, starting from the root."""

import logging
import re
import string
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from chairlift.errors import brief
from chairlift.text.schema import lexer
from chairlift.text.schema.cases import Case, Unfolder
from chairlift.text.schema.document import Budget, Document, Schema
from chairlift.text.schema.errors import Refused, Unenforceable
from chairlift.text.schema.pattern import Pattern, translate
from chairlift.text.schema.scalars import (
    LONGEST,
    Constants,
    Text,
    constants,
    literal,
    numbers,
    text_of,
)
from chairlift.text.schema.shapes import Entry, Members, Node, Shape, blamed, pruned, with_a_value

MAX_MEMBERS = 2000  # declared properties of one object, or leading items of one array
_PATTERN_STEPS = 20  # what asking the lexer counts as
_TRIAL_STEPS = 400
_COUNT = re.compile(r"\{[0-9,]")  # without one, a pattern cannot outgrow its own size

log = logging.getLogger("chairlift")


# A grammar has no memory of values. But these are disjoint, so one from each cannot repeat.
_INITIALS = [*string.digits, *(letter + letter.upper() for letter in string.ascii_lowercase)]
_STARTS = [*(f"^[{each}]" for each in _INITIALS), f"^(?:[^{''.join(_INITIALS)}]|$)"]
_CUTS = [-(10**18), *range(20), *(d * 10**e for e in (1, 2, 3) for d in range(2, 11)), 10**18]
_DISJOINT: list[Schema] = [
    *({"type": "number", "minimum": a, "exclusiveMaximum": b} for a, b in pairwise(_CUTS)),
    *({"type": "string", "pattern": start} for start in _STARTS),
    *({"const": value} for value in (True, False, None)),
    *({"type": kind} for kind in ("array", "object")),
]


def shape_of(schema: Any, budget: Budget, *also: Schema) -> Node:
    """Raises Refused, with the path, if nothing at all can be written."""
    return _Graph(Document(schema, budget)).finished(also)


class _Graph:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._unfolder = Unfolder(self._document)
        self._nodes: dict[frozenset[int], Node] = {}
        self._derived: dict[Any, Schema] = {}
        self._pending: deque[tuple[Node, list[Any]]] = deque()
        self._tried: set[Text] = set()
        self._kept: list[Any] = []  # so that no id is used again

    def finished(self, also: Sequence[Schema]) -> Node:
        root = self._node([self._document.root, *also], "$")
        while self._pending:
            node, schemas = self._pending.popleft()
            try:
                self._fill(node, schemas)
            except Refused as error:
                raise Refused(f"at {node.path}, {error}") from None
        nodes = list(self._nodes.values())
        if root not in (possible := with_a_value(nodes, self._document.spend)):
            cause = blamed(root, possible)
            raise Refused(f"at {cause.path}, {cause.obstacle or 'no value can be written'}")
        for node in nodes:
            node.options = [o for option in node.options if (o := pruned(option, possible))]
        if first := next((node for node in nodes if node.obstacle), None):
            log.warning("Answers will do without a part of %s: %s", first.path, first.obstacle)
        return root

    def _node(self, schemas: Iterable[Any], path: str) -> Node:
        schemas = [schema for schema in schemas if schema is not True and schema != {}]
        if (key := frozenset(map(id, schemas))) not in self._nodes:
            self._document.spend(4)
            self._nodes[key] = node = Node(path if len(path) < 200 else f"{path[:80]}…{path[-80:]}")
            self._pending.append((node, schemas))
            self._kept.append(schemas)
        return self._nodes[key]

    def _fill(self, node: Node, schemas: list[Any]) -> None:
        listed: dict[str, Any] = {}
        for case in self._unfolder.cases(schemas):
            self._document.spend(4 + len(case.values or ()) * (1 + len(case.stated("pattern"))))
            for kinds, shapes in self._shapes(case, node.path):
                try:
                    for shape in shapes if kinds & case.kinds else ():
                        if isinstance(shape, Constants):
                            listed |= {repr(value): value for value in shape.values}
                        else:
                            node.options.append(shape)
                except Unenforceable as error:
                    node.obstacle = str(error)
        node.options += [Constants(list(listed.values()))] * bool(listed)

    def _shapes(self, case: Case, path: str) -> Iterator[tuple[set[str], Iterable[Shape]]]:
        yield set(case.kinds), map(Constants, map(constants, [case]))  # lazy, like the others
        if case.values is None:
            yield {"string"}, self._texts(case)
            yield {"integer", "fraction"}, numbers(case)
        yield {"array"}, self._arrays(case, path)
        yield {"object"}, self._objects(case, path)

    def _texts(self, case: Case) -> Iterator[Text]:
        text = text_of(case)
        if text.least > (LONGEST if text.most is None else text.most):
            return
        sources = case.stated("pattern")
        counted = any(_COUNT.search(source) for source in sources)
        if text.patterns and text not in self._tried:
            self._tried.add(text)
            self._document.spend(len(text.terminal()) // 8 + _TRIAL_STEPS * counted)
        try:
            if not text.patterns or lexer.has_text(text.terminal()):
                if counted:
                    lexer.try_out(text.terminal(), not all(p.regex for p in text.patterns))
                yield text
        except Unenforceable as error:
            named = brief(next(iter(sources + case.stated("format")), ""))
            raise Unenforceable(f"the pattern {named}: {error}") from None

    def _arrays(self, case: Case, path: str) -> Iterator[Members]:
        least, most = case.least("minItems"), case.most("maxItems")
        leading: list[list[Any]] = []
        rest: list[Any] = []
        wanted = [part for part in case.parts if "contains" in part]
        length = max(map(len, case.stated("prefixItems")), default=0)
        for part in wanted:  # the first items are the ones that it contains
            count = int(part.get("minContains", 1))
            least, length = max(least, count), max(length, count)
            if part.get("maxContains", count) < count:
                return
        _check_count(length, "leading items")
        for index in range(length + 1):
            leading.append(rest := [_item(part, index) for part in case.parts])
            for part in wanted:
                if index < part.get("minContains", 1):
                    rest.append(part["contains"])
                elif "maxContains" in part:
                    rest.append(self._derived.setdefault(id(part), {"not": part["contains"]}))
        entries = [Entry(self._node(each, f"{path}[{i}]")) for i, each in enumerate(leading[:-1])]
        if not any(case.stated("uniqueItems")) or (most is not None and most < 2):
            others = [Entry(self._node(rest, f"{path}[*]"))]
            yield Members(False, entries, others, least, most, gapless=True)
        elif entries and least < 2:
            yield Members(False, entries[:1], [], least, most)
        elif entries:
            raise Unenforceable("uniqueItems cannot be enforced beside prefixItems or contains")
        else:
            entries = [Entry(self._node([*rest, one], f"{path}[*]")) for one in self._apart(rest)]
            yield Members(False, entries, [], least, most)

    def _apart(self, schemas: list[Any]) -> list[Schema]:
        """Schemas that share no value, and divide these."""
        cases = list(self._unfolder.cases(schemas))
        kinds = {kind for case in cases for kind in case.kinds}
        values = dict.fromkeys(value for case in cases for value in case.values or ())
        if kinds & {"array", "object"} or any(case.values is None for case in cases):
            return _DISJOINT
        _check_count(len(values), "values that must be unique")
        return [self._derived.setdefault(value, {"const": value[1]}) for value in values]

    def _objects(self, case: Case, path: str) -> Iterator[Members]:
        required = case.names("required")
        names = case.names("properties") | required
        keys = list(self._unfolder.cases([{"type": "string"}, *case.stated("propertyNames")]))
        self._document.spend(len(keys) * len(names))
        invited = case.stated("additionalProperties") + case.stated("unevaluatedProperties")
        declares = any(case.stated("patternProperties")) or any(
            False not in case.declared(name) for name in names
        )
        shut = declares and all(each is False for each in invited)  # or a model would ramble on
        names |= {name: None for key in keys if key.values for name in constants(key)}
        _check_count(len(names), "properties")
        self._document.spend(len(names) * len(case.parts) // 4)

        entries = []
        for name in names:
            schemas = [schema for part in case.parts for schema in self._rules(case, part, name)]
            if not any(_names(key, name) for key in keys):
                schemas = [False]
            entries.append(Entry(self._node(schemas, f"{path}.{name}"), name, name in required))
        others = [
            Entry(self._node(schemas, f"{path}.*"), text._replace(patterns=text.patterns + marks))
            for marks, schemas in self._undeclared(case, names, shut)
            for key in keys
            if key.values is None
            for text in self._texts(key)
        ]
        others = [other for other in others if _has_keys(other)]
        least, most = case.least("minProperties"), case.most("maxProperties")
        if least - len(required) > 1 and others:  # a key that came twice would count once
            value, key, _ = others[0]
            assert isinstance(key, Text)
            apart = (key._replace(patterns=(*key.patterns, translate(s))) for s in _STARTS)
            self._document.spend(len(_STARTS) * _PATTERN_STEPS)
            entries += filter(_has_keys, (Entry(value, each) for each in apart))
            others = []
        yield Members(True, entries, others, least, most)

    def _rules(self, case: Case, part: Schema, name: str) -> list[Any]:
        """What one part asks of the property with this name."""
        patterns = part.get("patternProperties", {})
        self._document.spend(len(patterns))
        sure = [s for p, s in patterns.items() if lexer.matches(translate(p).terminal, name)]
        maybe = [s for p, s in patterns.items() if not lexer.matches(_not(p).terminal, name)]
        if name in part.get("properties", ()):
            return [part["properties"][name], *maybe]
        if sure:
            return maybe
        if "additionalProperties" in part or "unevaluatedProperties" not in part:
            return [part.get("additionalProperties", True), *maybe]
        evaluated = any(name in inner.get("properties", ()) for inner in self._within(case, part))
        return [evaluated or part["unevaluatedProperties"], *maybe]

    def _within(self, case: Case, part: Schema) -> list[Schema]:
        """The parts of the case that this one brought in."""
        found, unseen = [part], {id(each) for each in case.parts if each is not part}
        for outer in found:
            inner = [schema for key in ("allOf", "anyOf", "oneOf") for schema in outer.get(key, ())]
            inner += [outer[key] for key in ("if", "then", "else") if key in outer]
            inner += [self._document.follow(outer["$ref"])] if "$ref" in outer else []
            self._document.spend(len(inner))
            for own in (self._document.keywords(s) for s in inner if isinstance(s, dict)):
                if id(own) in unseen:
                    unseen.remove(id(own))
                    found.append(own)
        return found

    def _undeclared(
        self, case: Case, names: Iterable[str], shut: bool
    ) -> Iterator[tuple[tuple[Pattern, ...], list[Any]]]:
        """What other keys are like, and their values: those of one pattern, and those of none."""
        patterns = case.names("patternProperties")
        self._document.spend(len(patterns) * (len(patterns) + _PATTERN_STEPS))
        listed = " | ".join(map(literal, names))
        for own in [*patterns, *[None] * (not shut)]:
            schemas = [
                part.get("patternProperties", {}).get(
                    own, part.get("additionalProperties", part.get("unevaluatedProperties", True))
                )
                for part in case.parts
            ]
            if not any(schema is False for schema in schemas):
                marks = [translate(p) if p == own else _not(p) for p in patterns]
                yield (*marks, *[Pattern(f"~({listed})", None)] * bool(listed)), schemas


def _item(part: Schema, index: int) -> Any:
    if index < len(leading := part.get("prefixItems", ())):
        return leading[index]
    return part.get("items", part.get("unevaluatedItems", True))


def _not(pattern: str) -> Pattern:
    return translate(pattern, negated=True)


def _names(key: Case, name: str) -> bool:
    listed = key.values is None or ("string", name) in key.values
    return listed and (len(key.parts) == 1 or text_of(key, formats=False).admits(name))


def _has_keys(entry: Entry) -> bool:
    assert isinstance(entry.key, Text)
    return not entry.key.patterns or lexer.has_text(entry.key.terminal())


def _check_count(count: int, what: str) -> None:
    if count > MAX_MEMBERS:
        raise Refused(f"there are {count:,} {what}, and the limit is {MAX_MEMBERS:,}")
