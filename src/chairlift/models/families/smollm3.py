from chairlift.graph.rope import RopeSpec
from chairlift.models.config import Config, Count, Factor, Positions, Switch
from chairlift.models.families import llama
from chairlift.models.family import family


class SmolLM3(Config):
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Positions = 32768
    tie_word_embeddings: Switch = True
    rope_theta: Factor | None = 2e6
    use_sliding_window: Switch = False
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: Count | None = 4

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers:
            self.require_each_layer("no_rope_layers", self.no_rope_layers)
            return bool(self.no_rope_layers[layer])  # despite the name, 1 means that it has RoPE
        return (layer + 1) % (self.no_rope_layer_interval or 4) != 0

    def slides(self, layer: int) -> bool:
        return bool(self.use_sliding_window) and not self.rotates(layer)

    def rope(self, layer: int) -> RopeSpec | None:
        return super().rope(layer) if self.rotates(layer) else None


family("smollm3", "SmolLM3ForCausalLM", SmolLM3)(llama.build)
