import math
from functools import partial
from typing import Any

import numpy as np

from chairlift.checkpoint.views import constant
from chairlift.errors import ModelError, brief
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Logits, Lookup, Op
from chairlift.models.blocks import attend, gated_mlp, pre_norm_decoder, project
from chairlift.models.config import Count, Factor, Positions, Window
from chairlift.models.families.mistral import Mistral
from chairlift.models.family import family

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(Mistral):
    ROPE_EXTRAS = ("llama_4_scaling_beta",)

    head_dim: Count | None = 128
    max_position_embeddings: Positions = 262144
    rms_norm_eps: Factor = 1e-5
    sliding_window: Window | None = None

    def rope_settings(self, layer: int) -> dict[str, Any]:
        return super().rope_settings(layer) or _YARN


def query_scale(c: Ministral3) -> Op | None:
    """Queries grow with the logarithm of how many original contexts lie behind them."""
    rope, beta = c.rope(0), c.rope_settings(0).get("llama_4_scaling_beta")
    if not rope or not beta:
        return None
    if not isinstance(beta, int | float) or not 0 < beta < 1e3:
        raise ModelError(f"llama_4_scaling_beta must be a positive number, not {brief(beta)}")
    positions = min(rope.reach, 2**24)
    steps = [1 + beta * math.log(1 + n) for n in range(math.ceil(positions / rope.original))]
    scales = np.array(steps, np.float32).repeat(min(rope.original, positions))[:positions, None]
    return Lookup(constant(scales), range(1), by="position")


@family("ministral3", "Ministral3ForCausalLM", Ministral3)
def build(b: Builder, c: Ministral3) -> Logits:
    scale = query_scale(c)

    def attention(layer: Builder, x: Op) -> Op:
        q, k, v = project(layer, x, c, "qkv")
        return layer.linear("o_proj", attend(layer, c, q * scale if scale else q, k, v), x.width)

    return pre_norm_decoder(b, c, attention, partial(gated_mlp, c=c))
