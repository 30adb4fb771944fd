"""Groups a graph's ops into the fewer, larger calls that the kernels offer.

A call normalises or activates its input on the way in. On the way out, it scales its result and
adds a base.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from chairlift.checkpoint.tensor import Tensor
from chairlift.graph.graph import Graph
from chairlift.graph.ops import (
    Activate,
    Add,
    Attention,
    Clamp,
    Conv,
    Experts,
    Linear,
    Logits,
    Merge,
    Multiply,
    Norm,
    Op,
    Route,
    Scale,
    Vector,
)


@dataclass(frozen=True)
class Input:
    value: Op
    norm: Norm | None = None
    activation: str = "none"

    @classmethod
    def of(cls, op: Op, size: int | None = None) -> "Input":
        """Takes a norm in, if it has this size where one is given."""
        return cls(op.x, op) if isinstance(op, Norm) and size in (None, op.size) else cls(op)


@dataclass(frozen=True)
class Call:
    """Gives `base + scale * core`, where the core is one op with what it could absorb."""

    results: tuple[Op, ...]  # side by side in one buffer
    core: Op
    inputs: tuple[Input, ...] = ()
    parts: tuple[Linear, ...] = ()  # of a product: side by side, or else a gate and its values
    activation: str = "none"
    scale: float | Tensor = 1.0
    base: Op | None = None

    @property
    def reads(self) -> list[Op]:
        return [each.value for each in self.inputs] + ([self.base] if self.base else [])


class Calls(NamedTuple):
    body: list[Call]
    tail: list[Call]  # for the rows with output only

    @property
    def all(self) -> list[Call]:
        return self.body + self.tail


def fuse(graph: Graph) -> Calls:
    """From the output backwards, each needed op takes the largest pattern that ends in it."""
    needed: set[Op] = {graph.output}
    calls: list[Call] = []
    for op in reversed(graph.ops):
        if op in needed:
            calls.append(_with_epilogue(op))
            needed.update(calls[-1].reads)
    calls.reverse()
    split, bases = graph.body_length([call.core for call in calls]), {call.base for call in calls}
    return Calls(_side_by_side(calls[:split], bases), _side_by_side(calls[split:], bases))


def _with_epilogue(result: Op) -> Call:
    base, term = (result.a, result.b) if isinstance(result, Add) else (None, result)
    scale, core = (term.factor, term.x) if isinstance(term, Scale) else (1.0, term)
    if core is result:
        return _core(core)
    if isinstance(core, Linear | Multiply | Activate | Norm | Experts) and not _is_conv(core):
        return replace(_core(core), results=(result,), scale=scale, base=base)
    return Call((result,), result, (Input(core),), scale=scale, base=base)


def _core(op: Op) -> Call:
    def call(*inputs: Input, parts: tuple[Linear, ...] = (), activation: str = "none") -> Call:
        return Call((op,), op, inputs, parts, activation)

    match op:
        case Linear(Activate(x, kind) as a) if not _is_conv(a):
            return call(Input(x, activation=kind), parts=(op,))
        case Linear(x):
            return call(Input.of(x), parts=(op,))
        case Multiply(Activate(Linear() as gate, kind), Linear() as up) if _alike(gate, up):
            return call(Input.of(gate.x), parts=(gate, up), activation=kind)
        case Multiply(Activate(x, kind) as a, b) if not _is_conv(a):
            return call(Input.of(x), Input.of(b), activation=kind)
        case Multiply(a, b):
            return call(Input.of(a), Input.of(b))
        case Activate(Conv() as conv, kind):
            return replace(_core(conv), results=(op,), activation=kind)
        case Activate(x, kind):
            return call(Input.of(x), activation=kind)
        case Norm():
            return call(Input.of(op))
        case Attention(head_dim=size):
            return call(*(Input.of(x, size) for x in op.inputs))
        case Experts(x, routes):
            return call(Input.of(x), Input(routes), activation=op.activation)
        case Route(x) | Logits(x) | Vector(x) | Merge(x) | Clamp(x):
            return call(Input.of(x))
    return call(*map(Input, op.inputs))


def _side_by_side(calls: list[Call], bases: set[Op | None]) -> list[Call]:
    """Plain projections of one input become one product, where the first of them stood."""
    merged: dict[object, Call] = {}
    for call in calls:
        (result,) = call.results
        plain = isinstance(result, Linear) and result not in bases  # a base fills its buffer
        key = _signature(call.parts[0]) if plain else result
        if first := merged.get(key):
            call = replace(first, results=(*first.results, result), parts=first.parts + call.parts)
        merged[key] = call
    return list(merged.values())


def _is_conv(op: Op) -> bool:
    return isinstance(op, Activate) and isinstance(op.x, Conv)


def _alike(a: Linear, b: Linear) -> bool:
    return _signature(a) == _signature(b) and a.width == b.width


def _signature(op: Linear) -> tuple[object, ...]:
    return op.x, op.min_precision, op.bias is None, op.weight.dtype
