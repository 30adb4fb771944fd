from pydantic import AliasChoices, Field

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Conv, Embed, Logits, Op, Route
from chairlift.models.blocks import attend, experts, gated_mlp, project, tables
from chairlift.models.config import Config, Count, Factor, Mixture, Positions, Size, Switch, Taps
from chairlift.models.family import family

GATE_UP_DOWN = ("w1", "w3", "w2")


class Lfm2(Config):
    LAYER_TYPES = ("full_attention", "conv")

    intermediate_size: Size = Field(
        validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    tie_word_embeddings: Switch = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    rms_norm_eps: Factor = Field(1e-5, validation_alias="norm_eps")
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Positions = 128000
    rope_theta: Factor | None = 1e6
    full_attn_idxs: list[int] | None = None
    conv_L_cache: Taps = 3
    conv_bias: Switch = False
    block_auto_adjust_ff_dim: Switch = True
    block_ffn_dim_multiplier: Factor | None = 1.0
    block_multiple_of: Size = 256

    def recurs(self, layer: int) -> bool:
        return self.full_attn_idxs is not None and layer not in self.full_attn_idxs

    def feed_forward(self, mlp: Builder, x: Op) -> Op:
        inner = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            inner = 2 * inner // 3
            if self.block_ffn_dim_multiplier:
                inner = int(self.block_ffn_dim_multiplier * inner)
                inner += -inner % self.block_multiple_of
        return gated_mlp(mlp, x, self, inner=inner, names=GATE_UP_DOWN)


class Lfm2Moe(Lfm2, Mixture):
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1792
    num_dense_layers: int = 2
    use_expert_bias: Switch = True
    norm_topk_prob: Switch = True
    routed_scaling_factor: Factor = 1.0

    def feed_forward(self, mlp: Builder, x: Op) -> Op:
        if mlp.layer < self.num_dense_layers:
            return gated_mlp(mlp, x, self, names=GATE_UP_DOWN)
        routes = Route(
            x,
            mlp.tensor("gate.weight", self.experts, x.width),
            self.num_experts_per_tok,
            bool(self.norm_topk_prob),
            rule="sigmoid",
            preference=mlp.tensor("expert_bias", self.experts) if self.use_expert_bias else None,
        )
        inner = self.moe_intermediate_size
        mixed = experts(mlp["experts"], x, routes, self, inner, names=GATE_UP_DOWN)
        return mixed * self.routed_scaling_factor


def short_conv(b: Builder, x: Op, length: int, bias: bool) -> Op:
    gate_in, gate_out, z = b.linears("in_proj", x, x.width, x.width, x.width, bias=bias)
    taps = b.tensor("conv.weight", x.width, 1, length)
    mixed = Conv(gate_in * z, taps, b.tensor("conv.bias", x.width) if bias else None)
    return b.linear("out_proj", gate_out * mixed, x.width, bias)


def attention(b: Builder, x: Op, c: Lfm2) -> Op:
    q, k, v = project(b, x, c, "qkv")
    q, k = b.norm("q_layernorm", q, c.head_size), b.norm("k_layernorm", k, c.head_size)
    return b.linear("out_proj", attend(b, c, q, k, v), x.width)


@family("lfm2", "Lfm2ForCausalLM", Lfm2)
@family("lfm2_moe", "Lfm2MoeForCausalLM", Lfm2Moe)
def build(b: Builder, c: Lfm2) -> Logits:
    embedding, head = tables(b, c)
    x: Op = Embed(embedding)
    for layer in b.layers(c.num_hidden_layers):
        h = layer.norm("operator_norm", x)
        if c.layer_type(layer.layer) == "conv":
            x += short_conv(layer["conv"], h, c.conv_L_cache, bool(c.conv_bias))
        else:
            x += attention(layer["self_attn"], h, c)
        x += c.feed_forward(layer["feed_forward"], layer.norm("ffn_norm", x))
    return Logits(b.norm("embedding_norm", x), head)
