"""The arrays that a case allows."""

from collections.abc import Hashable, Iterator
from functools import partial
from itertools import accumulate, combinations, product
from math import comb, prod
from typing import Any

from chairlift.grammar.json_schema.cases import Case
from chairlift.grammar.json_schema.document import Schema
from chairlift.grammar.json_schema.graph import Graph, check_count
from chairlift.grammar.json_schema.scalars import Constants, constants
from chairlift.grammar.json_schema.shapes import Entry, Members, Node, Shape
from chairlift.grammar.json_schema.values import identity

_MAX_STATES = 1000  # of counting what an array contains. Past that it is left to validation
_MAX_CHOICES = 3000  # over all the states of remembering which listed values a set has

_State = tuple[int, tuple[int, ...]]  # items so far, and those that match each `contains`


class Arrays:
    def __init__(self, graph: Graph, case: Case, path: str) -> None:
        self._graph = graph
        self._path = path
        self._least, self._most = case.least("minItems"), case.most("maxItems")
        self._wanted = [part for part in case.parts if "contains" in part]
        evaluating = [graph.within(case, part, "unevaluatedItems") for part in case.parts]
        parts = [*case.parts, *(inner for each in evaluating for inner in each)]
        self._leading = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        check_count(self._leading, "leading items")
        self._unique = any(case.stated("uniqueItems")) and not self._leading
        self._schemas = [  # for each leading item, and then for all the rest
            [_item(part, inner, index) for part, inner in zip(case.parts, evaluating, strict=True)]
            for index in range(self._leading + 1)
        ]
        self._rests: dict[_State, Node] = {}
        self._pending: list[_State] = []

    def shapes(self) -> list[Shape]:
        if any(_fewest(part) > part.get("maxContains", _fewest(part)) for part in self._wanted):
            return []
        if self._unique and (listed := self._listed()) is not None:
            size = len(listed)
            self._most = size if self._most is None else min(self._most, size)
            if self._least > self._most:
                return []
            choices = accumulate(comb(size, n) * (size - n) for n in range(self._least))
            if self._least > 1 and not self._wanted and all(n <= _MAX_CHOICES for n in choices):
                return self._subsets(listed)
        counts = prod(int(part.get("maxContains", _fewest(part))) + 1 for part in self._wanted)
        if counts * max(self._most or 0, self._least, self._leading, 1) > _MAX_STATES:
            self._least, self._wanted = max([self._least, *map(_fewest, self._wanted)]), []
        shapes: list[Shape] = list(self._after(0, (0,) * len(self._wanted)))
        for state in self._pending:
            self._rests[state].options += self._after(*state)
        return shapes

    def _listed(self) -> list[Any] | None:
        """The items, if they are constants."""
        values: dict[Hashable, Any] = {}
        for case in self._graph.unfolder.cases(self._schemas[0]):
            if case.kinds & {"array", "object"}:
                return None
            if case.values is None and case.kinds - {"boolean", "null"}:
                return None
            values |= {identity(v): v for v in constants(case)}
        return list(values.values())

    def _subsets(self, listed: list[Any]) -> list[Shape]:
        """No value comes twice until there are enough, since a repeat would leave too few."""
        blank = partial(self._graph.blank, self._path)
        items, enough = [blank() for _ in listed], blank()
        for item, value in zip(items, listed, strict=True):
            item.options.append(Constants([value]))
        enough.options.append(self._uncounted(self._least, []))
        later: dict[frozenset[Node], Node] = {}  # by the items that have come, of which one more
        for size in reversed(range(self._least)):
            here = {frozenset(used): blank() for used in combinations(items, size)}
            for used, node in here.items():
                for item in (item for item in items if item not in used):
                    rest, first = later.get(used | {item}, enough), [Entry(item, required=True)]
                    node.options.append(Members(False, first, [], then=rest, unique=True))
            later = here
        return later[frozenset()].options

    def _after(self, index: int, counts: tuple[int, ...]) -> Iterator[Members]:
        """The ways to go on. While items are counted, each leads to another state."""
        tallies = list(zip(self._wanted, counts, strict=True))
        ways = [self._ways(part, count) for part, count in tallies]
        enough = all(count >= _fewest(part) for part, count in tallies)
        if enough and all(len(each) == 1 for each in ways):
            yield self._uncounted(index, [each[0][0] for each in ways])
            return
        if enough and index >= self._least:
            yield Members(False, [], [], unique=self._unique)
        if index == self._most:
            return
        following = index + 1
        if self._most is None:  # from here on, all places are alike
            following = min(following, max(self._least, self._leading))
        for chosen in product(*ways):
            item = self._node(index, [schema for schema, _ in chosen])
            if (state := (following, tuple(count for _, count in chosen))) not in self._rests:
                self._rests[state] = self._graph.blank(self._path)
                self._pending.append(state)
            first = [Entry(item, required=True)]
            yield Members(False, first, [], then=self._rests[state], unique=self._unique)

    def _ways(self, part: Schema, count: int) -> list[tuple[Any, int]]:
        """What the next item may be, each with the count after it."""
        if "maxContains" not in part:
            missing = count < _fewest(part)
            return [(part["contains"], count + 1), (True, count)] if missing else [(True, count)]
        other = self._graph.document.opposite(part["contains"]), count
        return [(part["contains"], count + 1), other] if count < part["maxContains"] else [other]

    def _uncounted(self, index: int, also: list[Any]) -> Members:
        entries = [Entry(self._node(place, also)) for place in range(index, self._leading)]
        others = [Entry(self._node(self._leading, also))]
        least, most = max(self._least - index, 0), self._most and self._most - index
        return Members(False, entries, others, least, most, gapless=True, unique=self._unique)

    def _node(self, index: int, also: list[Any]) -> Node:
        place = index if index < self._leading else "*"
        schemas = self._schemas[min(index, self._leading)]
        return self._graph.node([*schemas, *also], f"{self._path}[{place}]")


def _fewest(part: Schema) -> int:
    return int(part.get("minContains", 1))


def _item(part: Schema, inner: list[Schema], index: int) -> Any:
    """What one part asks of the item at this place. The `inner` ones may have evaluated it."""
    if index < len(leading := part.get("prefixItems", ())):
        return leading[index]
    if "items" in part or "unevaluatedItems" not in part:
        return part.get("items", True)
    for each in inner:
        if index < len(each.get("prefixItems", ())) or {"items", "unevaluatedItems"} & each.keys():
            return True
    contained = [each["contains"] for each in (part, *inner) if "contains" in each]
    return (
        {"anyOf": [part["unevaluatedItems"], *contained]} if contained else part["unevaluatedItems"]
    )
