from functools import partial

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Logits
from chairlift.models.blocks import attention, gated_mlp, pre_norm_decoder
from chairlift.models.config import Config, Count, Positions, Window
from chairlift.models.family import family


class Mistral(Config):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Positions = 131072
    sliding_window: Window | None = 4096

    def slides(self, layer: int) -> bool:
        return True


@family("mistral", "MistralForCausalLM", Mistral)
def build(b: Builder, c: Mistral) -> Logits:
    return pre_norm_decoder(b, c, partial(attention, c=c), partial(gated_mlp, c=c))
