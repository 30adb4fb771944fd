from functools import partial

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Logits, Op
from chairlift.models.blocks import attention, gated_mlp, pre_norm_decoder
from chairlift.models.config import Config, Count
from chairlift.models.families.qwen2 import Qwen2
from chairlift.models.family import family


class Qwen3(Qwen2):
    head_dim: Count | None = 128


def normed_attention(b: Builder, x: Op, c: Config) -> Op:
    return attention(b, x, c, qkv_bias=c.attention_bias, out_bias=c.attention_bias, qk_norm=True)


@family("qwen3", "Qwen3ForCausalLM", Qwen3)
def build(b: Builder, c: Qwen3) -> Logits:
    return pre_norm_decoder(b, c, partial(normed_attention, c=c), partial(gated_mlp, c=c))
