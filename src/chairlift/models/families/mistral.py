from functools import partial

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Logits, Op, Route
from chairlift.models.blocks import attention, experts, gated_mlp, pre_norm_decoder
from chairlift.models.config import Config, Count, Factor, Mixture, Positions, Window
from chairlift.models.family import family


class Mistral(Config):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Positions = 131072
    sliding_window: Window | None = 4096

    def slides(self, layer: int) -> bool:
        return True


class Mixtral(Mistral, Mixture):
    num_experts_per_tok: Count = 2
    rms_norm_eps: Factor = 1e-5
    rope_theta: Factor | None = 1e6
    sliding_window: Window | None = None


@family("mistral", "MistralForCausalLM", Mistral)
@family("ministral", "MinistralForCausalLM", Mistral)
def build(b: Builder, c: Mistral) -> Logits:
    return pre_norm_decoder(b, c, partial(attention, c=c), partial(gated_mlp, c=c))


@family("mixtral", "MixtralForCausalLM", Mixtral)
def build_with_experts(b: Builder, c: Mixtral) -> Logits:
    def mix(moe: Builder, x: Op) -> Op:
        router = moe.tensor("gate.weight", c.experts, x.width)
        routes = Route(x, router, c.num_experts_per_tok, renormalise=True)
        return experts(moe["experts"], x, routes, c, c.intermediate_size, names=("w1", "w3", "w2"))

    renamed = "layers.0.mlp.gate.weight" in b  # as transformers 5 holds them in memory
    mlp = "mlp" if renamed else "block_sparse_moe"
    return pre_norm_decoder(b, c, partial(attention, c=c), mix, mlp)
