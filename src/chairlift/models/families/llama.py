from functools import partial

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Logits
from chairlift.models.blocks import attention, gated_mlp, pre_norm_decoder
from chairlift.models.config import Config
from chairlift.models.family import family


@family("llama", "LlamaForCausalLM", Config)
def build(b: Builder, c: Config) -> Logits:
    attend = partial(attention, c=c, qkv_bias=c.attention_bias, out_bias=c.attention_bias)
    return pre_norm_decoder(b, c, attend, partial(gated_mlp, c=c, bias=c.mlp_bias))
