"""Gives each value that a schema describes its shapes, starting from the root."""

from collections.abc import Iterator
from typing import Any

from chairlift.grammar.json_schema.arrays import Arrays
from chairlift.grammar.json_schema.cases import Case
from chairlift.grammar.json_schema.document import Budget, Document, Schema
from chairlift.grammar.json_schema.errors import Refused
from chairlift.grammar.json_schema.graph import Graph
from chairlift.grammar.json_schema.numbers import numbers
from chairlift.grammar.json_schema.objects import Objects
from chairlift.grammar.json_schema.scalars import Constants, constants
from chairlift.grammar.json_schema.shapes import Node, Shape, blamed, pruned, with_a_value
from chairlift.grammar.json_schema.strings import Strings


def shape_of(schema: Any, budget: Budget, *also: Schema) -> Node:
    """Raises Refused, with the path, if nothing at all can be written."""
    graph = Graph(Document(schema, budget))
    root, strings = graph.node([schema, *also], "$"), Strings(graph.document)
    while graph.pending:
        node, schemas = graph.pending.popleft()
        try:
            _fill(node, schemas, graph, strings)
        except Refused as error:
            raise Refused(f"at {node.path}, {error}") from None
    if root not in (possible := with_a_value(graph.nodes, budget.spend)):
        raise Refused(f"at {blamed(root, possible).path}, no value can be written")
    for node in graph.nodes:
        node.options = [shape for option in node.options if (shape := pruned(option, possible))]
    return root


def _fill(node: Node, schemas: list[Any], graph: Graph, strings: Strings) -> None:
    listed: dict[str, Any] = {}
    for case in graph.unfolder.cases(schemas):
        graph.document.spend(4 + len(case.values or ()) * (1 + len(case.stated("pattern"))))
        for shape in _shapes(case, node.path, graph, strings):
            if isinstance(shape, Constants):
                listed |= {repr(value): value for value in shape.values}
            else:
                node.options.append(shape)
    if listed:
        node.options.append(Constants(list(listed.values())))


def _shapes(case: Case, path: str, graph: Graph, strings: Strings) -> Iterator[Shape]:
    yield Constants(constants(case))
    if case.values is None and "string" in case.kinds:
        yield from strings.of(case)
    if case.values is None and case.kinds & {"integer", "fraction"}:
        yield from numbers(case)
    if "array" in case.kinds:
        yield from Arrays(graph, case, path).shapes()
    if "object" in case.kinds:
        yield from Objects(graph, strings, case, path).shapes()
