"""The ops. Each stands for its own result: `width` floats for every token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, dataclass_transform

from chairlift.checkpoint.tensor import Tensor
from chairlift.graph.rope import RopeSpec

Activation = Literal["silu", "gelu", "erf_gelu", "sigmoid", "tanh"]  # "gelu" is the tanh form
Gating = Literal[Activation, "clamped"]  # gpt-oss's (up + 1) * gate * sigmoid(1.702 * gate), to 7
Precision = Literal["int4", "int6", "int8", "float32"]
Pooling = Literal["first", "last", "mean", "max"]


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

    def __mul__(self, other: "Op | float | Tensor") -> "Op":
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


class Lookup(Op):
    """Some columns of a row in a table that no product reads, so that it stays in its file.

    The row is chosen `by` the token, its position, or the part of the text that it is in. A text
    has two parts: the two texts of a pair, or a prompt and the rest.
    """

    table: Tensor
    columns: range
    scale: float = 1.0
    by: Literal["token", "position", "part"] = "token"

    @cached_property
    def width(self) -> int:
        return len(self.columns)


class WithFeatures(Op):
    """`x`, but for a picture's rows. Those take a part of its features, as wide as `x`.

    The first part stands in place of `x`, and any other is added to it.
    """

    x: Op
    part: int


class Patches(Op):
    """The pixels of a tower's row: (level / 255 - mean) / deviation."""

    size: int
    mean: tuple[float, ...]  # for each channel
    deviation: tuple[float, ...]
    channels_first: bool = True  # or else each pixel's channels are neighbours

    @cached_property
    def width(self) -> int:
        return 3 * self.size**2


class Positions(Op):
    """What a tower has learned of where a patch lies.

    One table is a square grid, which is stretched to the tile. Of two, the first is read at the
    patch's column and the second at its row, and those are added.
    """

    tables: tuple[Tensor, ...]

    @cached_property
    def width(self) -> int:
        return self.tables[0].shape[1]


class Merge(Op):
    """One row for each square of patches: their rows side by side, or their mean."""

    x: Op
    side: int
    mean: bool = False

    @cached_property
    def width(self) -> int:
        return self.x.width if self.mean else self.x.width * self.side**2


class Concat(Op):
    a: Op
    b: Op

    @cached_property
    def width(self) -> int:
        return self.a.width + self.b.width


class Clamp(Op):
    x: Op
    low: Tensor  # of one value, as is the other
    high: Tensor


class Norm(Op):
    """An RMS norm of each run of `size` values: the whole row, or a head."""

    x: Op
    size: int
    gain: Tensor | None
    epsilon: float
    gain_offset: float = 0.0
    bias: Tensor | None = None  # makes it a layer norm, which takes the mean out first


class Origin(NamedTuple):
    """Which rows a weight is, of which module in transformers. Adapters name those."""

    module: str
    outputs: int
    rows: Sequence[int]


class Linear(Op):
    x: Op
    weight: Tensor
    bias: Tensor | None = None
    min_precision: Precision = "int4"
    origin: Origin | None = None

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
    factor: float | Tensor  # of one value


class Multiply(Op):
    """`b` is as wide as `a`, or one value."""

    a: Op
    b: Op


class Add(Op):
    a: Op
    b: Op


class Attention(Op):
    """Attention, with keys and values in the cache. Query heads share KV heads evenly."""

    q: Op
    k: Op
    v: Op
    head_dim: int
    scale: float
    rope: RopeSpec | None
    window: int | None  # positions that a query sees on a side, its own included
    sinks: Tensor | None = None  # for each head, a score that joins the softmax and has no value
    owner: "Attention | None" = None  # an earlier op that has cached the same keys and values
    causal: bool = True  # or else a text is computed whole, and nothing outlasts the op
    biases: Tensor | None = None  # of scores: head, key's position less query's (0 in the middle)
    two_way: bool = False  # the rows of a picture's tile all see each other

    @cached_property
    def inputs(self) -> tuple[Op, ...]:
        return (self.q,) if self.owner else (self.q, self.k, self.v)

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_dim


class Conv(Op):
    """A causal convolution of each channel by itself. Its state is its latest inputs."""

    x: Op
    taps: Tensor  # channel, 1, tap; the oldest input's first
    bias: Tensor | None = None

    @property
    def history(self) -> int:
        return self.taps.shape[-1] - 1


class DeltaRule(Op):
    """Gated DeltaNet. Its state is a matrix S for each value head, and a token does this to it:

    S *= exp(-exp(log_rates) * softplus(decay + decay_bias))
    S += outer(k, sigmoid(beta) * (v - k @ S))

    The result is q @ S / sqrt(key_dim). Queries and keys are scaled to length 1 first.
    """

    qkv: Op
    decay: Op
    beta: Op
    key_heads: int
    key_dim: int
    log_rates: Tensor
    decay_bias: Tensor
    tiled: bool = False  # value heads take the key heads in turn, and not a run of them each

    @cached_property
    def width(self) -> int:
        return self.qkv.width - 2 * self.key_heads * self.key_dim

    @property
    def value_dim(self) -> int:
        return self.width // self.beta.width


class Route(Op):
    """Each token's top k experts and their weights, from a router kept in float32.

    A tie goes to the expert with the lower index, and no token is dropped for capacity.
    """

    x: Op
    router: Tensor
    top_k: int
    renormalise: bool  # so that the chosen weights add up to 1
    rule: Literal["softmax", "sigmoid"] = "softmax"
    bias: Tensor | None = None  # of the router
    preference: Tensor | None = None  # added to the weights for choosing only
    scales: Tensor | None = None  # of the final weights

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
    activation: Gating
    biases: tuple[tuple[Tensor, Tensor, Tensor], ...] = ()  # each expert's: gate, up and down

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return self.gate + self.up + self.down


class Pool(Op):
    """One row for each text."""

    x: Op
    how: Pooling
    second_part: bool = False  # pools only the text's second part, as `Lookup` defines it


class Vector(Op):
    """The output of a model that embeds or scores, or of a tower."""

    x: Op


class Logits(Op):
    x: Op
    table: Tensor  # the embedding's own, where the two are tied
    scale: float = 1.0
    cap: float | None = None  # gives cap * tanh(logit / cap)

    @cached_property
    def width(self) -> int:
        return len(self.table)

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.table,)
