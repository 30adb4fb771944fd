from functools import partial

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Logits, Op, Route
from chairlift.models.blocks import experts, gated_mlp, pre_norm_decoder
from chairlift.models.config import Count, Mixture, Size, Switch
from chairlift.models.families.qwen2 import Qwen2
from chairlift.models.families.qwen3 import normed_attention
from chairlift.models.family import family


class Qwen3Moe(Qwen2, Mixture):
    num_key_value_heads: Count | None = 4
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: Switch = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def slides(self, layer: int) -> bool:
        return bool(self.use_sliding_window)


@family("qwen3_moe", "Qwen3MoeForCausalLM", Qwen3Moe)
def build(b: Builder, c: Qwen3Moe) -> Logits:
    def feed_forward(mlp: Builder, x: Op) -> Op:
        if mlp.layer in (c.mlp_only_layers or ()) or (mlp.layer + 1) % c.decoder_sparse_step:
            return gated_mlp(mlp, x, c)
        router = mlp.tensor("gate.weight", c.experts, x.width)
        routes = Route(x, router, c.num_experts_per_tok, renormalise=bool(c.norm_topk_prob))
        return experts(mlp["experts"], x, routes, c, c.moe_intermediate_size)

    return pre_norm_decoder(b, c, partial(normed_attention, c=c), feed_forward)
