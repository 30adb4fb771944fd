"""The parts that families share, under the names that transformers gives their tensors."""

from collections.abc import Callable
from dataclasses import replace

from chairlift.checkpoint.tensor import Tensor
from chairlift.checkpoint.views import transposed
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Attention, Embed, Experts, Logits, Op, Route
from chairlift.models.config import Config

Branch = Callable[[Builder, Op], Op]

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def pre_norm_decoder(
    b: Builder, c: Config, attend: Branch, feed_forward: Branch, mlp: str = "mlp"
) -> Logits:
    """Llama's outline, which most families fill with branches of their own."""
    embedding, head = tables(b, c)
    x = b.with_features(Embed(embedding))
    for layer in b.layers(c.num_hidden_layers):
        mixer = "linear_attn" if c.layer_type(layer.layer) == "linear_attention" else "self_attn"
        x += attend(layer[mixer], layer.norm("input_layernorm", x))
        x += feed_forward(layer[mlp], layer.norm("post_attention_layernorm", x))
        x = b.with_features(x, layer.layer + 1)
    return Logits(b.norm("norm", x), head)


def tables(b: Builder, c: Config) -> tuple[Tensor, Tensor]:
    """The embedding and the head.

    If they are tied, a checkpoint may store either or both. Two that differ are both used.
    """
    head = replace(b, prefix=b.inventory.head_prefix)
    places = [(b, "embed_tokens.weight"), (head, "lm_head.weight")]
    if c.tie_word_embeddings:
        places = [(owner, name) for owner, name in places if name in owner] or places[:1]
    found = [owner.tensor(name, c.vocab_size, c.hidden_size) for owner, name in places]
    if c.tie_word_embeddings and len(found) == 2 and found[0].same_as(found[1]):
        found.pop()
    return found[0], found[-1]


def attention(
    b: Builder,
    x: Op,
    c: Config,
    *,
    qkv_bias: bool | None = False,
    out_bias: bool | None = False,
    qk_norm: bool = False,
    fused: bool = False,
) -> Op:
    if fused:
        q, k, v = b.linears("qkv_proj", x, c.query_width, c.kv_width, c.kv_width)
    else:
        q, k, v = project(b, x, c, "qkv", qkv_bias)
    if qk_norm:
        q, k = b.norm("q_norm", q, c.head_size), b.norm("k_norm", k, c.head_size)
    return b.linear("o_proj", attend(b, c, q, k, v), x.width, bool(out_bias))


def project(b: Builder, x: Op, c: Config, names: str, bias: bool | None = False) -> list[Op]:
    """The projections that `names` lists, such as "qkv" or "kv"."""
    widths = {"q": c.query_width, "k": c.kv_width, "v": c.kv_width}
    return [b.linear(f"{name}_proj", x, widths[name], bool(bias)) for name in names]


def attend(b: Builder, c: Config, q: Op, k: Op, v: Op) -> Attention:
    rope, window = c.rope(b.layer), c.window(b.layer)
    two_way = b.feature_parts > 0 and c.two_way(b.layer)
    return Attention(
        q, k, v, c.head_size, c.attention_scale, rope, window, causal=c.causal, two_way=two_way
    )


def gated_mlp(
    b: Builder,
    x: Op,
    c: Config,
    *,
    inner: int | None = None,
    bias: bool | None = False,
    fused: bool = False,
    names: tuple[str, str, str] = _PROJECTIONS,
) -> Op:
    inner = inner or c.intermediate_size
    if fused:
        gate, up = b.linears("gate_up_proj", x, inner, inner)
    else:
        gate, up = (b.linear(name, x, inner, bool(bias)) for name in names[:2])
    gated = Activate(gate, c.activation) * up
    return b.linear(names[2], gated, x.width, bool(bias))


def experts(
    b: Builder,
    x: Op,
    routes: Route,
    c: Config,
    inner: int,
    stacked: tuple[str, str] = ("gate_up_proj", "down_proj"),
    names: tuple[str, str, str] = _PROJECTIONS,
) -> Experts:
    """From two `stacked` tensors for all experts, or else from three `names` for each."""
    each = range(len(routes.router))
    if f"0.{names[0]}.weight" in b:
        shapes = [(inner, x.width), (inner, x.width), (x.width, inner)]
        gate, up, down = (
            tuple(b.tensor(f"{expert}.{name}.weight", *shape) for expert in each)
            for name, shape in zip(names, shapes, strict=True)
        )
    else:
        gate_up = _unstacked(b, stacked[0], len(each), 2 * inner, x.width)
        gate, up = zip(*(matrix.split(inner, inner) for matrix in gate_up), strict=True)
        down = _unstacked(b, stacked[1], len(each), x.width, inner)
    return Experts(x, routes, gate, up, down, c.activation)


def _unstacked(b: Builder, name: str, count: int, outputs: int, inputs: int) -> tuple[Tensor, ...]:
    """Qwen3-VL was published with its experts transposed, which only their shape shows."""
    if outputs != inputs and b.inventory.shape_of(b.prefix + name) == (count, inputs, outputs):
        whole = b.tensor(name, count, inputs, outputs)
        return tuple(transposed(whole[expert]) for expert in range(count))
    whole = b.tensor(name, count, outputs, inputs)
    return tuple(whole[expert] for expert in range(count))
