"""Groups a graph's ops into the fewer, larger calls that the kernels offer.

A call normalises its input on the way in, and scales its result and adds a base on the way out.
"""

from dataclasses import dataclass, replace

from chairlift.graph.graph import Graph
from chairlift.graph.ops import (
    Activate,
    Add,
    Attention,
    Embed,
    Experts,
    Linear,
    Logits,
    Multiply,
    Norm,
    Op,
    Route,
    Scale,
)


@dataclass(frozen=True)
class Input:
    value: Op
    norm: Norm | None = None

    @classmethod
    def of(cls, op: Op) -> "Input":
        return cls(op.x, op) if isinstance(op, Norm) else cls(op)


@dataclass(frozen=True)
class Call:
    """Gives `base + scale * core`, where the core is one op with what it could absorb."""

    results: tuple[Op, ...]  # side by side in one buffer
    core: Op
    inputs: tuple[Input, ...] = ()
    parts: tuple[Linear, ...] = ()  # of a product: side by side, or else a gate and its values
    activation: str = "none"
    scale: float = 1.0
    base: Op | None = None

    @property
    def reads(self) -> list[Op]:
        return [each.value for each in self.inputs] + ([self.base] if self.base else [])


def fuse(graph: Graph) -> list[Call]:
    """From the output backwards, each needed op takes the largest pattern that ends in it."""
    needed: set[Op] = {graph.output}
    calls: list[Call] = []
    for op in reversed(graph.ops):
        if op not in needed:
            continue
        calls.append(call := _with_epilogue(op))
        if isinstance(op, Attention) and (projections := _projections(call)):
            calls.append(call := projections)
        needed.update(call.reads)
    return calls[::-1]


def _with_epilogue(result: Op) -> Call:
    base, term = (result.a, result.b) if isinstance(result, Add) else (None, result)
    scale, core = (term.factor, term.x) if isinstance(term, Scale) else (1.0, term)
    if core is not result and isinstance(core, Embed | Attention | Route | Add | Scale):
        return Call((result,), result, (Input(core),), scale=scale, base=base)
    return replace(_core(core), results=(result,), scale=scale, base=base)


def _core(op: Op) -> Call:
    def call(*inputs: Input, parts: tuple[Linear, ...] = (), activation: str = "none") -> Call:
        return Call((op,), op, inputs, parts, activation)

    match op:
        case Linear(x):
            return call(Input.of(x), parts=(op,))
        case Multiply(Activate(Linear() as gate, kind), Linear() as up) if _alike(gate, up):
            return call(Input.of(gate.x), parts=(gate, up), activation=kind)
        case Multiply(a, b):
            return call(Input.of(a), Input(b))
        case Activate(x, kind):
            return call(Input.of(x), activation=kind)
        case Norm():
            return call(Input.of(op))
        case Attention(q, k, v, head_dim):
            per_head = [isinstance(x, Norm) and len(x.gain) == head_dim for x in (q, k)]
            heads = (
                Input.of(x) if own else Input(x) for x, own in zip((q, k), per_head, strict=True)
            )
            return call(*heads, Input(v))
        case Experts(x, routes):
            return call(Input.of(x), Input(routes), activation=op.activation)
        case Route(x) | Logits(x):
            return call(Input.of(x))
    return call()


def _projections(attention: Call) -> Call | None:
    """Queries, keys and values as one product, where they project the same input."""
    parts = tuple(each.value for each in attention.inputs if isinstance(each.value, Linear))
    if len(set(parts)) < 3 or not _alike(*parts):
        return None
    return Call(parts, parts[0], (Input.of(parts[0].x),), parts)


def _alike(*parts: Linear) -> bool:
    return len({(part.x, part.min_precision, part.bias is None) for part in parts}) == 1
