from chairlift.graph.builder import Builder
from chairlift.graph.ops import Embed, Logits, Op, Route
from chairlift.models.blocks import attention, experts, gated_mlp, tables
from chairlift.models.config import Config, Count, Factor, Mixture
from chairlift.models.family import family


class Granite(Config):
    embedding_multiplier: Factor = 1.0
    attention_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier

    def feed_forward(self, layer: Builder, x: Op) -> Op:
        return gated_mlp(layer["mlp"], x, self, bias=self.mlp_bias)


class GraniteMoe(Granite, Mixture):
    num_experts_per_tok: Count = 2

    def feed_forward(self, layer: Builder, x: Op) -> Op:
        moe = layer["block_sparse_moe"]
        renamed = "router.weight" in moe  # as transformers 5 holds them in memory
        router = moe.tensor(f"router{'' if renamed else '.layer'}.weight", self.experts, x.width)
        routes = Route(x, router, self.num_experts_per_tok, renormalise=True)
        if renamed:
            return experts(moe["experts"], x, routes, self, self.intermediate_size)
        stacked = ("input_linear.weight", "output_linear.weight")
        return experts(moe, x, routes, self, self.intermediate_size, stacked)


@family("granite", "GraniteForCausalLM", Granite)
@family("granitemoe", "GraniteMoeForCausalLM", GraniteMoe)
def build(b: Builder, c: Granite) -> Logits:
    embedding, head = tables(b, c)
    x: Op = Embed(embedding, scale=c.embedding_multiplier)
    for layer in b.layers(c.num_hidden_layers):
        h = layer.norm("input_layernorm", x)
        h = attention(
            layer["self_attn"], h, c, qkv_bias=c.attention_bias, out_bias=c.attention_bias
        )
        x += h * c.residual_multiplier
        h = c.feed_forward(layer, layer.norm("post_attention_layernorm", x))
        x += h * c.residual_multiplier
    return Logits(b.norm("norm", x), head, scale=1 / c.logits_scaling)
