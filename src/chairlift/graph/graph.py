"""A model's ops, in an order in which they can run."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import NamedTuple, TypeVar

from chairlift.cache.layout import Group, Layout
from chairlift.graph.adapter import Adapter
from chairlift.graph.ops import Attention, Conv, DeltaRule, Embed, Logits, Lookup, Op, Pool, Vector

AnyOp = TypeVar("AnyOp", bound=Op)

# Runs of tokens. Once all but the last have been said, the last one's logit gets the bias.
SequenceBias = tuple[tuple[tuple[int, ...], float], ...]


class Place(NamedTuple):
    """Where an op's state lies: in the blocks of a group, from a byte on."""

    group: int
    offset: int


class Graph:
    def __init__(self, output: Logits | Vector, positions: int) -> None:
        self.output = output
        self.ops = _inputs_first(output)
        tables = [op.table for op in self.each(Embed)]
        tables += [op.table for op in self.each(Lookup) if op.by == "token"]
        self.vocabulary = len(tables[0]) if tables else 1
        self.pool = pool = next(iter(self.each(Pool)), None)
        causal = all(op.causal for op in self.each(Attention))
        self.needs_whole_texts = not causal or (pool is not None and pool.how != "last")
        reaches = (op.rope.reach for op in self.each(Attention) if op.rope)
        self.context = max([positions, *reaches])
        self.adapters: tuple[Adapter, ...] = ()
        self.sequence_bias: SequenceBias = ()
        self.writers = [op for op in self.ops if _writes_state(op)]
        split = self.body_length(self.ops)
        self.body, self.tail = self.ops[:split], self.ops[split:]

    def body_length(self, ops: list[Op]) -> int:
        """The first ops, the *body*, run on every row. The *tail* runs on rows with output."""
        if self.pool and self.pool.how in ("mean", "max"):
            return ops.index(self.pool)
        return max(map(ops.index, self.writers)) + 1

    def with_adapters(self, adapters: Iterable[Adapter]) -> "Graph":
        adapted = copy(self)
        adapted.adapters = tuple(adapters)
        return adapted

    def with_sequence_bias(self, runs: SequenceBias) -> "Graph":
        biased = copy(self)
        biased.sequence_bias = runs
        return biased

    def each(self, kind: type[AnyOp]) -> list[AnyOp]:
        return [op for op in self.ops if isinstance(op, kind)]

    def lay_out(
        self, block_bytes: Callable[[Op], int], once: bool = False
    ) -> tuple[Layout, dict[Op, Place]]:
        """Groups the ops with equal needs, given each one's share of a block.

        Ops share one place if nothing reads their state later. That is so in an encoder, and in a
        model that runs only `once`, as it does while it is fitted.
        """
        once = once and not any(op.owner for op in self.each(Attention))
        needs = {op: _needs(op) for op in self.writers}
        kinds = sorted(set(needs.values()), key=lambda kind: (kind.recurrent, kind.window or 0))
        sizes, places = dict.fromkeys(kinds, 0), {}
        for op, kind in needs.items():
            passing = once or (isinstance(op, Attention) and not op.causal)
            offset = 0 if passing else sizes[kind]
            places[op] = Place(kinds.index(kind), offset)
            sizes[kind] = max(sizes[kind], offset + block_bytes(op))
        places |= {op: places[op.owner] for op in self.each(Attention) if op.owner}
        return Layout(tuple(k._replace(block_bytes=size) for k, size in sizes.items())), places


def _writes_state(op: Op) -> bool:
    return isinstance(op, Conv | DeltaRule) or (isinstance(op, Attention) and not op.owner)


def _needs(op: Op) -> Group:
    if not isinstance(op, Attention):
        return Group(0, recurrent=True)
    return Group(0, op.window if op.causal else None)


def _inputs_first(output: Op) -> list[Op]:
    ordered: dict[Op, None] = {}
    path = [output]
    while path:
        if missing := next((op for op in path[-1].inputs if op not in ordered), None):
            path.append(missing)
        else:
            ordered[path.pop()] = None
    return list(ordered)
