"""What may be written for a schema, as a graph from which dead ends can be pruned."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from chairlift.grammar.json_schema.scalars import Constants, Number, Text


@dataclass(eq=False)
class Node:
    path: str  # of the first place in an answer that it stands for
    options: list["Shape"] = field(default_factory=list)


class Entry(NamedTuple):
    value: Node
    key: str | Text | None = None
    required: bool = False


class Members(NamedTuple):
    """Some of the entries in order, and then any number of the others: an array or an object."""

    keyed: bool
    entries: list[Entry]
    others: list[Entry]
    least: int = 0
    most: int | None = None
    gapless: bool = False  # after an entry that is left out, nothing follows
    then: Node | None = None  # an array whose items follow the entries, which are all required
    unique: bool = False  # it is a set: no item may come twice, and an item's place means nothing


Shape = Constants | Text | Number | Members


def with_a_value(nodes: list[Node], spend: Callable[[int], None]) -> set[Node]:
    """Those with a finite value. Inner nodes were made later, so few rounds are needed."""
    possible: set[Node] = set()
    while True:
        before, nodes = len(possible), [node for node in nodes if node not in possible]
        for node in reversed(nodes):
            spend(len(node.options))
            if any(pruned(option, possible) for option in node.options):
                possible.add(node)
        if len(possible) == before:
            return possible


def pruned(shape: Shape, possible: set[Node]) -> Shape | None:
    """Without the members that have no value, or None if it cannot do without them."""
    if not isinstance(shape, Members):
        return shape
    if shape.then and shape.then not in possible:
        return None
    entries, others = [], [entry for entry in shape.others if entry.value in possible]
    for entry in shape.entries:
        if entry.value in possible:
            entries.append(entry)
        elif entry.required:
            return None
        elif shape.gapless:
            others = []
            break
    least = max(shape.least, sum(entry.required for entry in entries))
    if (shape.most is not None and least > shape.most) or (least > len(entries) and not others):
        return None
    return shape._replace(entries=entries, others=others)


def blamed(root: Node, possible: set[Node]) -> Node:
    """The innermost value that is needed and cannot be written."""
    trail = [root]
    while True:
        needed = (
            entry.value
            for shape in trail[-1].options
            if isinstance(shape, Members)
            for entry in shape.entries + shape.others
            if entry.required or shape.least
        )
        if not (inner := next((n for n in needed if n not in possible and n not in trail), None)):
            return trail[-1]
        trail.append(inner)
