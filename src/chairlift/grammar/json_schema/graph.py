"""The values that a schema describes, as nodes that are made once and filled in later."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from chairlift.grammar.json_schema.cases import Case, Unfolder
from chairlift.grammar.json_schema.document import Document, Schema
from chairlift.grammar.json_schema.errors import Refused
from chairlift.grammar.json_schema.shapes import Node

MAX_MEMBERS = 2000  # declared properties of one object, or leading items of one array


class Graph:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.unfolder = Unfolder(document)
        self.nodes: list[Node] = []
        self.pending: deque[tuple[Node, list[Any]]] = deque()
        self._known: dict[frozenset[int], tuple[Node, list[Any]]] = {}  # which keeps ids taken

    def node(self, schemas: Iterable[Any], path: str) -> Node:
        """For a value that meets all of these."""
        schemas = [schema for schema in schemas if schema is not True and schema != {}]
        if (key := frozenset(map(id, schemas))) not in self._known:
            self._known[key] = self.blank(path), schemas
            self.pending.append(self._known[key])
        return self._known[key][0]

    def blank(self, path: str) -> Node:
        self.document.spend(4)
        self.nodes.append(Node(path if len(path) < 200 else f"{path[:80]}…{path[-80:]}"))
        return self.nodes[-1]

    def within(self, case: Case, part: Schema, keyword: str) -> list[Schema]:
        """The parts that may evaluate a member before this `unevaluated…` keyword sees it."""
        if keyword not in part:
            return []
        found, unseen = [part], {id(each) for each in case.parts if each is not part}
        siblings = []
        for outer in found:
            siblings += self.unfolder.siblings(case, outer)
            inner = [schema for key in ("allOf", "anyOf", "oneOf") for schema in outer.get(key, ())]
            inner += [outer[key] for key in ("if", "then", "else") if key in outer]
            inner += [self.document.follow(outer["$ref"])] if "$ref" in outer else []
            self.document.spend(len(inner))
            for rules in (self.document.keywords(s) for s in inner if isinstance(s, dict)):
                if id(rules) in unseen:
                    unseen.remove(id(rules))
                    found.append(rules)
        return found[1:] + siblings


def check_count(count: int, what: str) -> None:
    if count > MAX_MEMBERS:
        raise Refused(f"there are {count:,} {what}, and the limit is {MAX_MEMBERS:,}")
