from dataclasses import replace
from typing import Any

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Embed, Logits, Op
from chairlift.models.blocks import gated_mlp, tables
from chairlift.models.config import (
    Config,
    Count,
    Factor,
    Positions,
    Switch,
    Vocabulary,
    Window,
)
from chairlift.models.families.qwen3 import normed_attention
from chairlift.models.family import family


class Gemma3(Config):
    vocab_size: Vocabulary = 262208
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: Switch = True
    hidden_activation: str | None = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Factor = 256
    sliding_window: Window | None = 4096
    sliding_window_pattern: Count | None = 6
    rope_theta: Factor | None = 1e6
    rope_local_base_freq: Factor = 1e4
    use_bidirectional_attention: Switch = False  # EmbeddingGemma

    @property
    def causal(self) -> bool:
        return not self.use_bidirectional_attention

    @property
    def attention_scale(self) -> float:
        return self.query_pre_attn_scalar**-0.5

    def slides(self, layer: int) -> bool:
        return (layer + 1) % (self.sliding_window_pattern or 6) != 0

    def two_way(self, layer: int) -> bool:
        return True

    def rope_settings(self, layer: int) -> dict[str, Any]:
        if (kind := self.layer_type(layer)) == "full_attention":
            return super().rope_settings(layer)
        return {
            "rope_theta": self.rope_local_base_freq,
            **(self.rope_parameters or {}).get(kind, {}),
        }


@family("gemma3_text", "Gemma3ForCausalLM", Gemma3)
def build(b: Builder, c: Gemma3) -> Op:
    b = replace(b, gain_offset=1.0)
    embedding, head = tables(b, c)
    x = b.with_features(Embed(embedding, scale=c.hidden_size**0.5))
    for layer in b.layers(c.num_hidden_layers):
        h = layer.norm("input_layernorm", x)
        x += layer.norm("post_attention_layernorm", normed_attention(layer["self_attn"], h, c))
        h = layer.norm("pre_feedforward_layernorm", x)
        x += layer.norm("post_feedforward_layernorm", gated_mlp(layer["mlp"], h, c))
    x = b.norm("norm", x)
    return Logits(x, head) if c.causal else x
