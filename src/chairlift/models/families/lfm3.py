from typing import Any

import numpy as np
from pydantic import AliasChoices, Field

from chairlift.checkpoint.views import constant
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Embed, Linear, Logits, Op, Origin
from chairlift.models.blocks import attend, gated_mlp, project, tables
from chairlift.models.config import Config, Count, Factor, Positions, Switch, Taps, Window
from chairlift.models.families.lfm2 import GATE_UP_DOWN, short_conv
from chairlift.models.family import family

_ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
}


class Lfm3(Config):
    LAYER_TYPES = ("full_attention", "sliding_attention", "conv")

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 128
    max_position_embeddings: Positions = 128000
    tie_word_embeddings: Switch = True
    rms_norm_eps: Factor = Field(1e-5, validation_alias=AliasChoices("norm_eps", "rms_norm_eps"))
    sliding_window: Window | None = 256
    rope_theta: Factor | None = 1e6
    conv_L_cache: Taps = 7
    conv_bias: Switch = False
    use_sandwich_norm: Switch = True
    use_attention_gate: Switch = True

    def recurs(self, layer: int) -> bool:
        return layer == 0 or layer % 2 == 1

    def slides(self, layer: int) -> bool:
        return layer % 4 == 0

    def rope_settings(self, layer: int) -> dict[str, Any]:
        return super().rope_settings(layer) or _ROPES[self.layer_type(layer)]


def attention(b: Builder, x: Op, c: Lfm3) -> Op:
    q, k, v = project(b, x, c, "qkv", c.attention_bias)
    out: Op = attend(b, c, b.norm("q_norm", q, c.head_size), b.norm("k_norm", k, c.head_size), v)
    if c.use_attention_gate:
        out = Activate(head_gates(b, x, c), "sigmoid") * out
    return b.linear("o_proj", out, x.width, bool(c.attention_bias))


def head_gates(b: Builder, x: Op, c: Lfm3) -> Op:
    """One value for each head, which a matrix of ones and zeros spreads over the head."""
    heads = c.num_attention_heads
    name = "g_proj" if "g_proj.weight" in b else "gate_proj"  # transformers renames it
    gates = Linear(
        x,
        b.tensor(f"{name}.weight", heads, x.width),
        min_precision="int8",
        origin=Origin(f"layers.{b.layer}.self_attn.g_proj", heads, range(heads)),
    )
    spread = np.eye(heads, dtype=np.float32).repeat(c.head_size, 0)
    return Linear(gates, constant(spread), min_precision="float32")


@family("lfm3", "Lfm3ForCausalLM", Lfm3)
def build(b: Builder, c: Lfm3) -> Logits:
    def sandwiched(layer: Builder, name: str, h: Op) -> Op:
        return layer.norm(name, h) if c.use_sandwich_norm else h

    embedding, head = tables(b, c)
    x: Op = Embed(embedding)
    for layer in b.layers(c.num_hidden_layers):
        h = layer.norm("operator_norm", x)
        if c.layer_type(layer.layer) == "conv":
            h = short_conv(layer["conv"], h, c.conv_L_cache, bool(c.conv_bias))
        else:
            h = attention(layer["self_attn"], h, c)
        x += sandwiched(layer, "post_operator_norm", h)
        h = gated_mlp(layer["feed_forward"], layer.norm("ffn_norm", x), c, names=GATE_UP_DOWN)
        x += sandwiched(layer, "post_ffn_norm", h)
    return Logits(b.norm("embedding_norm", x), head)
