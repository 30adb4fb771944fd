"""The ops. Each stands for its own result: `width` floats for every token."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, dataclass_transform

from chairlift.checkpoint.tensor import Tensor
from chairlift.graph.rope import RopeSpec

Activation = Literal["silu", "gelu"]  # GELU in its tanh form
Precision = Literal["int4", "int8"]


@dataclass_transform(frozen_default=True, eq_default=False)
class Op:
    """Every subclass is a frozen dataclass, equal only to itself."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        self.width  # noqa: B018  (known from the start, so a deep model needs no deep recursion)

    @cached_property
    def inputs(self) -> tuple["Op", ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, Op))

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return ()

    def __add__(self, other: "Op") -> "Op":
        return Add(self, other)

    def __mul__(self, other: "Op | float") -> "Op":
        return Multiply(self, other) if isinstance(other, Op) else Scale(self, other)


class Embed(Op):
    table: Tensor
    scale: float = 1.0

    @cached_property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.table,)


class Norm(Op):
    """An RMS norm: of each head by itself, where the gain is as short as a head."""

    x: Op
    gain: Tensor
    epsilon: float
    gain_offset: float = 0.0


class Linear(Op):
    x: Op
    weight: Tensor
    bias: Tensor | None = None
    min_precision: Precision = "int4"

    @cached_property
    def width(self) -> int:
        return len(self.weight)

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.weight,)


class Activate(Op):
    x: Op
    kind: Activation


class Scale(Op):
    x: Op
    factor: float


class Multiply(Op):
    a: Op
    b: Op


class Add(Op):
    a: Op
    b: Op


class Attention(Op):
    """Causal attention, with keys and values in the cache. Query heads share KV heads evenly."""

    q: Op
    k: Op
    v: Op
    head_dim: int
    scale: float
    rope: RopeSpec | None
    window: int | None  # positions that a query sees, its own included


class Route(Op):
    """Each token's top k experts and their softmax weights, from a router kept in float32."""

    x: Op
    router: Tensor
    top_k: int
    renormalise: bool  # so that the chosen weights add up to 1

    @cached_property
    def width(self) -> int:
        return 2 * self.top_k

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.router,)


class Experts(Op):
    """The weighted sum of the gated MLPs that a token was routed to."""

    x: Op
    routes: Route
    gate: tuple[Tensor, ...]
    up: tuple[Tensor, ...]
    down: tuple[Tensor, ...]
    activation: Activation
    down_precision: Precision = "int4"  # at least

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return self.gate + self.up + self.down


class Logits(Op):
    x: Op
    table: Tensor  # the embedding's own, where the two are tied
    scale: float = 1.0

    @cached_property
    def width(self) -> int:
        return len(self.table)

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.table,)
