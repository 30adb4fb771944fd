from functools import partial

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Logits
from chairlift.models.blocks import attention, gated_mlp, pre_norm_decoder
from chairlift.models.config import Config, Positions, Switch, Window
from chairlift.models.family import family


class Qwen2(Config):
    max_position_embeddings: Positions = 32768
    use_sliding_window: Switch = False
    sliding_window: Window | None = 4096
    max_window_layers: int | None = 28

    def slides(self, layer: int) -> bool:
        return bool(self.use_sliding_window) and layer >= (self.max_window_layers or 0)


@family("qwen2", "Qwen2ForCausalLM", Qwen2)
def build(b: Builder, c: Qwen2) -> Logits:
    return pre_norm_decoder(b, c, partial(attention, c=c, qkv_bias=True), partial(gated_mlp, c=c))
