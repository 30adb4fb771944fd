from typing import Annotated, Any

from pydantic import Field, model_validator

from chairlift.errors import ModelError
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Embed, Logits, Op, Route
from chairlift.graph.rope import RopeSpec
from chairlift.models.blocks import attention, experts, gated_mlp, tables
from chairlift.models.config import Config, Count, Factor, Mixture, Size
from chairlift.models.family import family

CountOrNone = Annotated[int, Field(ge=0, le=1024)]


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


class Granite4(GraniteMoe):
    """Every layer has a shared MLP, and perhaps experts beside it. Mamba layers are refused."""

    LAYER_TYPES = ("full_attention", "attention")

    num_local_experts: CountOrNone | None = 8
    num_experts_per_tok: CountOrNone = 2
    shared_intermediate_size: Size = 1024
    position_embedding_type: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_mamba(cls, given: Any) -> Any:
        if {"mamba", "linear_attention"} & set(given.get("layer_types") or ["mamba"]):
            raise ModelError(
                "this Granite has Mamba layers, which chairlift does not implement: use one "
                "without the H in its name, such as ibm-granite/granite-4.0-micro"
            )
        return given

    def rope(self, layer: int) -> RopeSpec | None:
        return super().rope(layer) if self.position_embedding_type == "rope" else None

    def feed_forward(self, layer: Builder, x: Op) -> Op:
        mlp, inner = layer["shared_mlp"], self.shared_intermediate_size
        gate, up = mlp.linears("input_linear", x, inner, inner)
        gated = Activate(gate, self.activation) * up
        shared = mlp.linear("output_linear", gated, x.width)
        return shared + super().feed_forward(layer, x) if self.num_local_experts else shared


@family("granite", "GraniteForCausalLM", Granite)
@family("granitemoe", "GraniteMoeForCausalLM", GraniteMoe)
@family("granitemoehybrid", "GraniteMoeHybridForCausalLM", Granite4)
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
