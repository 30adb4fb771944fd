"""How much arithmetic a graph asks for, and how that depends on a step's shape."""

import math
from collections import Counter
from collections.abc import Iterable
from statistics import mode
from typing import NamedTuple

from chairlift.graph.graph import Graph
from chairlift.graph.ops import Attention, DeltaRule, Experts, Linear, Logits, Op, Route
from chairlift.scheduling.shape import Structure


class Work(NamedTuple):
    """Multiply-adds."""

    dense: int  # for each row, in the matrices that all rows share
    routed: int  # for each row, in its own experts
    recurrent: int  # for each row, in its own state
    pair: int  # for each query and a position up to its own


def count_work(ops: list[Op]) -> Work:
    mixtures = (op for op in ops if isinstance(op, Experts))
    return Work(
        dense=count_weights(op for op in ops if isinstance(op, Linear | Route | Logits)),
        routed=sum(count_weights([op]) * op.routes.top_k // len(op.gate) for op in mixtures),
        recurrent=sum(4 * op.key_dim * op.width for op in ops if isinstance(op, DeltaRule)),
        pair=sum((2 if op.causal else 4) * op.width for op in ops if isinstance(op, Attention)),
    )


def usual_dtype(graph: Graph) -> str:
    """The type that most of the matrices are stored in."""
    return mode(op.weight.dtype for op in graph.each(Linear))


def count_weights(ops: Iterable[Op]) -> int:
    return sum(math.prod(matrix.shape) for op in ops for matrix in op.matrices)


def structure_of(graph: Graph) -> Structure:
    widths: Counter[int | None] = Counter()
    for op in graph.each(Attention):
        widths[op.window] += op.width
    mixtures = graph.each(Experts)
    experts = sum(len(op.gate) for op in mixtures)
    return Structure(
        windows=tuple((size, width / widths.total()) for size, width in widths.items() if size),
        routed_share=sum(op.routes.top_k for op in mixtures) / (experts or 1),
    )
