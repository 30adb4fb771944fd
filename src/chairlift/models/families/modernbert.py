"""An encoder with a decoder's outline: norms first, RoPE, a gated MLP, and mostly windows."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Lookup, Op, Pool
from chairlift.models.blocks import attend
from chairlift.models.config import Count, Encoder, Factor, Positions, Window
from chairlift.models.family import family
from chairlift.models.head import classifies


class ModernBert(Encoder):
    max_position_embeddings: Positions = 8192
    hidden_activation: str | None = "gelu"
    norm_eps: Factor = 1e-5
    norm_bias: bool = False
    sliding_window: Window | None = Field(128, alias="local_attention")
    global_attn_every_n_layers: Count = 3
    global_rope_theta: Factor = 1.6e5
    local_rope_theta: Factor = 1e4
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: Literal["gelu", "silu"] = "gelu"

    def slides(self, layer: int) -> bool:
        return layer % self.global_attn_every_n_layers != 0

    def rope_settings(self, layer: int) -> dict[str, Any]:
        theta = self.local_rope_theta if self.window(layer) else self.global_rope_theta
        return {"rope_theta": theta, **super().rope_settings(layer)}


def encoder(b: Builder, c: ModernBert) -> Op:
    table = b.tensor("embeddings.tok_embeddings.weight", c.vocab_size, c.hidden_size)
    x = b.layer_norm("embeddings.norm", Lookup(table, range(c.hidden_size)), c.norm_bias)
    attention_bias, mlp_bias = bool(c.attention_bias), bool(c.mlp_bias)
    for layer in b.layers(c.num_hidden_layers):
        h = layer.layer_norm("attn_norm", x, c.norm_bias) if layer.layer else x
        q, k, v = layer.linears("attn.Wqkv", h, *[x.width] * 3, bias=attention_bias)
        x += layer.linear("attn.Wo", attend(layer, c, q, k, v), x.width, attention_bias)
        h = layer.layer_norm("mlp_norm", x, c.norm_bias)
        gate, up = layer.linears("mlp.Wi", h, *[c.intermediate_size] * 2, bias=mlp_bias)
        x += layer.linear("mlp.Wo", Activate(gate, c.activation) * up, x.width, mlp_bias)
    return b.layer_norm("final_norm", x, c.norm_bias)


@family("modernbert", "ModernBertModel", ModernBert)
def build(b: Builder, c: ModernBert) -> Op:
    b = replace(b, epsilon=c.norm_eps)
    x, top = encoder(b, c), replace(b, prefix="")
    if not classifies(c.architectures):
        top.pass_over("head", "decoder")
        return x
    x = Pool(x, "first" if c.classifier_pooling == "cls" else "mean")
    x = top.linear("head.dense", x, x.width, c.classifier_bias, "float32")
    x = Activate(x, "erf_gelu" if c.classifier_activation == "gelu" else "silu")
    return top.linear("classifier", top.layer_norm("head.norm", x, c.norm_bias), 1, True, "float32")
