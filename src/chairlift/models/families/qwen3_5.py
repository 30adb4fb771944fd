from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from chairlift.errors import ModelError
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Conv, DeltaRule, Logits, Op, Route
from chairlift.models.blocks import attend, experts, gated_mlp, pre_norm_decoder, project
from chairlift.models.config import Config, Count, Factor, Mixture, Positions, Size, Taps
from chairlift.models.family import family

HeadSize = Annotated[int, Field(ge=1, le=256)]


class Qwen35(Config):
    LAYER_TYPES = ("full_attention", "linear_attention")
    ROPE_SECTIONS = (11, 11, 10)

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Positions = 32768
    partial_rotary_factor: Factor | None = 0.25
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: HeadSize = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    output_gate_type: Literal["swish", "silu"] | None = None
    tiled_value_heads: bool = False  # as GGUF orders them

    def recurs(self, layer: int) -> bool:
        return (layer + 1) % self.full_attention_interval != 0

    def feed_forward(self, mlp: Builder, x: Op) -> Op:
        return gated_mlp(mlp, x, self)


class Qwen35Moe(Qwen35, Mixture):
    intermediate_size: Size = Field(512, validation_alias="shared_expert_intermediate_size")
    num_key_value_heads: Count | None = 2
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 512

    def feed_forward(self, mlp: Builder, x: Op) -> Op:
        router = mlp.tensor("gate.weight", self.experts, x.width)
        routes = Route(x, router, self.num_experts_per_tok, renormalise=True)
        share = Activate(mlp.linear("shared_expert_gate", x, 1, min_precision="int8"), "sigmoid")
        shared = gated_mlp(mlp["shared_expert"], x, self) * share
        return shared + experts(mlp["experts"], x, routes, self, self.moe_intermediate_size)


def gated_attention(b: Builder, x: Op, c: Qwen35) -> Op:
    """In q_proj, each head's query is followed by its gate."""
    q, gate = b.alternating("q_proj", x, c.query_width, c.head_size, bool(c.attention_bias))
    k, v = project(b, x, c, "kv", c.attention_bias)
    attended = attend(b, c, b.norm("q_norm", q, c.head_size), b.norm("k_norm", k, c.head_size), v)
    return b.linear("o_proj", Activate(gate, "sigmoid") * attended, x.width, bool(c.attention_bias))


def delta_net(b: Builder, x: Op, c: Qwen35) -> Op:
    heads, key_heads = c.linear_num_value_heads, c.linear_num_key_heads
    if heads % key_heads:
        raise ModelError(f"{heads} linear value heads are no multiple of {key_heads} key heads")
    values = heads * c.linear_value_head_dim
    qkv = b.linear("in_proj_qkv", x, 2 * key_heads * c.linear_key_head_dim + values)
    taps = b.tensor("conv1d.weight", qkv.width, 1, c.linear_conv_kernel_dim)
    recalled = DeltaRule(
        Activate(Conv(qkv, taps), c.activation),
        b.linear("in_proj_a", x, heads, min_precision="int8"),
        b.linear("in_proj_b", x, heads, min_precision="int8"),
        key_heads,
        c.linear_key_head_dim,
        b.tensor("A_log", heads),
        b.tensor("dt_bias", heads),
        c.tiled_value_heads,
    )
    recalled_norm = replace(b, gain_offset=0.0).norm("norm", recalled, c.linear_value_head_dim)
    gate = Activate(b.linear("in_proj_z", x, values), "silu")
    return b.linear("out_proj", gate * recalled_norm, x.width)


@family("qwen3_5_text", "Qwen3_5ForCausalLM", Qwen35)
@family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", Qwen35Moe)
def build(b: Builder, c: Qwen35) -> Logits:
    def mix(mixer: Builder, x: Op) -> Op:
        attends = c.layer_type(mixer.layer) == "full_attention"
        return (gated_attention if attends else delta_net)(mixer, x, c)

    return pre_norm_decoder(replace(b, gain_offset=1.0), c, mix, c.feed_forward)
