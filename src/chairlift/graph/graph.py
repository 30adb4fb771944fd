"""A model's ops, in an order in which they can run."""

from typing import TypeVar

from chairlift.graph.ops import Attention, Logits, Op

AnyOp = TypeVar("AnyOp", bound=Op)


class Graph:
    def __init__(self, output: Logits, positions: int) -> None:
        self.output = output
        self.ops = _inputs_first(output)
        self.vocabulary = output.width
        reaches = (op.rope.reach for op in self.each(Attention) if op.rope)
        self.context = max([positions, *reaches])

    def each(self, kind: type[AnyOp]) -> list[AnyOp]:
        return [op for op in self.ops if isinstance(op, kind)]


def _inputs_first(output: Op) -> list[Op]:
    ordered: dict[Op, None] = {}
    path = [output]
    while path:
        if missing := next((op for op in path[-1].inputs if op not in ordered), None):
            path.append(missing)
        else:
            ordered[path.pop()] = None
    return list(ordered)
