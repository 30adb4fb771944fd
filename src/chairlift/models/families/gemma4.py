from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from chairlift.errors import ModelError
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Attention, Embed, Logits, Lookup, Norm, Op, Route
from chairlift.models.blocks import attend, experts, gated_mlp, project, tables
from chairlift.models.config import Config, Count, Factor, Positions, Size, Switch, Window
from chairlift.models.family import family

_ROPES: dict[str, Any] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


class Gemma4(Config):
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, dict[Literal["head_dim", "num_key_value_heads"], Count]] | None = (
        None
    )
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: Switch = True
    hidden_activation: str | None = "gelu_pytorch_tanh"
    sliding_window: Window | None = 512
    final_logit_softcapping: Factor | None = None
    use_bidirectional_attention: Literal["vision", False] | None = None  # among an image's tokens
    attention_k_eq_v: Switch = False
    num_kv_shared_layers: Annotated[int, Field(ge=0)] = 0
    use_double_wide_mlp: Switch = False
    vocab_size_per_layer_input: int = 262144
    hidden_size_per_layer_input: Annotated[int, Field(ge=0, le=2**17)] | None = 256
    enable_moe_block: Switch = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None

    @property
    def attention_scale(self) -> float:
        return 1.0

    def slides(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def layer_type(self, layer: int) -> str:
        return (
            "full_attention" if layer == self.num_hidden_layers - 1 else super().layer_type(layer)
        )

    def two_way(self, layer: int) -> bool:
        return self.use_bidirectional_attention == "vision" and bool(self.window(layer))

    def rope_settings(self, layer: int) -> dict[str, Any]:
        return (self.rope_parameters or _ROPES)[self.layer_type(layer)]

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def of_layer(self, layer: int) -> Self:
        """With that layer's own heads."""
        changes: dict[Any, Any] = {}
        if self.per_layer_config is not None:
            changes = {int(key): each for key, each in self.per_layer_config.items()}.get(layer, {})
        elif not self.window(layer):
            heads = self.attention_k_eq_v and self.num_global_key_value_heads
            changes = {
                "head_dim": self.global_head_dim,
                "num_key_value_heads": heads or self.kv_heads,
            }
        return self.model_validate(dict(self) | changes)


class Gemma4Unified(Gemma4):
    """The 12B model, which takes in images and sound without towers."""

    max_position_embeddings: Positions = 262144
    sliding_window: Window | None = 1024
    hidden_size_per_layer_input: Literal[0] | None = None


def attention(b: Builder, x: Op, c: Gemma4, latest: dict[str, Attention]) -> Op:
    """`latest` has the last layer of each type that made keys and values of its own."""
    kind = c.layer_type(b.layer)
    q = b.norm("q_norm", project(b, x, c, "q", c.attention_bias)[0], c.head_size)
    if c.shares_kv(b.layer):
        if (owner := latest.get(kind)) is None or owner.head_dim != c.head_size:
            raise ModelError(
                f"layer {b.layer} shares KV, and no earlier {kind} layer has its heads"
            )
        b.pass_over("k_proj", "v_proj", "k_norm")
        attended = replace(owner, q=q, owner=owner)
    else:
        one_for_both = c.attention_k_eq_v and kind == "full_attention"
        kv = project(b, x, c, "k" if one_for_both else "kv", c.attention_bias)
        k, v = b.norm("k_norm", kv[0], c.head_size), Norm(kv[-1], c.head_size, None, b.epsilon)
        attended = latest[kind] = attend(b, c, q, k, v)
    return b.linear("o_proj", attended, x.width, bool(c.attention_bias))


def feed_forward(layer: Builder, x: Op, c: Gemma4) -> Op:
    inner = c.intermediate_size * (2 if c.use_double_wide_mlp and c.shares_kv(layer.layer) else 1)
    dense = gated_mlp(layer["mlp"], layer.norm("pre_feedforward_layernorm", x), c, inner=inner)
    if not c.enable_moe_block:
        return dense
    count, top_k, width = c.num_experts, c.top_k_experts, c.moe_intermediate_size
    if not (count and top_k and width) or top_k > count:
        raise ModelError("enable_moe_block needs top_k_experts of num_experts, and their size")
    routes = Route(
        Norm(x, x.width, layer.tensor("router.scale", x.width), layer.epsilon) * x.width**-0.5,
        layer.tensor("router.proj.weight", count, x.width),
        top_k,
        renormalise=True,
        scales=layer.tensor("router.per_expert_scale", count),
    )
    mixed = experts(
        layer["experts"], layer.norm("pre_feedforward_layernorm_2", x), routes, c, width
    )
    dense = layer.norm("post_feedforward_layernorm_1", dense)
    return dense + layer.norm("post_feedforward_layernorm_2", mixed)


def layer_inputs(b: Builder, embedded: Op, c: Gemma4) -> list[Op]:
    """What each layer is told about the token itself, if anything."""
    if not (size := c.hidden_size_per_layer_input):
        return []
    if c.vocab_size_per_layer_input < c.vocab_size:
        raise ModelError("vocab_size_per_layer_input is less than vocab_size")
    depth = c.num_hidden_layers
    table = b.tensor("embed_tokens_per_layer.weight", c.vocab_size_per_layer_input, depth * size)
    inputs = []
    for index, part in enumerate(
        b.linears("per_layer_model_projection", embedded, *[size] * depth)
    ):
        projected = b.norm("per_layer_projection_norm", part * embedded.width**-0.5)
        looked_up = Lookup(table, range(index * size, (index + 1) * size), scale=size**0.5)
        inputs.append((looked_up + projected) * 0.5**0.5)
    return inputs


@family("gemma4_text", "Gemma4ForCausalLM", Gemma4)
@family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", Gemma4Unified)
def build(b: Builder, c: Gemma4) -> Logits:
    embedding, head = tables(b, c)
    x = b.with_features(Embed(embedding, scale=c.hidden_size**0.5))
    inputs, latest = layer_inputs(b, x, c), dict[str, Attention]()
    for index, layer in enumerate(b.layers(c.num_hidden_layers)):
        h = attention(
            layer["self_attn"], layer.norm("input_layernorm", x), c.of_layer(index), latest
        )
        x += layer.norm("post_attention_layernorm", h)
        x += layer.norm("post_feedforward_layernorm", feed_forward(layer, x, c))
        if inputs:
            gate = Activate(
                layer.linear("per_layer_input_gate", x, inputs[index].width), c.activation
            )
            h = layer.linear("per_layer_projection", gate * inputs[index], x.width)
            x += layer.norm("post_per_layer_input_norm", h)
        x *= layer.tensor("layer_scalar", 1)
    return Logits(b.norm("norm", x), head, cap=c.final_logit_softcapping)
