from functools import partial
from typing import Any

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Logits
from chairlift.models.blocks import attention, gated_mlp, pre_norm_decoder
from chairlift.models.config import Config, Factor, Positions
from chairlift.models.family import family


class Phi3(Config):
    max_position_embeddings: Positions = 4096
    original_max_position_embeddings: Positions | None = 4096
    rms_norm_eps: Factor = 1e-5

    def slides(self, layer: int) -> bool:
        return True

    def rope_settings(self, layer: int) -> dict[str, Any]:
        settings = super().rope_settings(layer)
        older = settings.get("rope_type", settings.get("type")) in ("su", "yarn")
        return settings | {"rope_type": "longrope"} if older else settings


@family("phi3", "Phi3ForCausalLM", Phi3)
def build(b: Builder, c: Phi3) -> Logits:
    attend = partial(attention, c=c, fused=True)
    return pre_norm_decoder(b, c, attend, partial(gated_mlp, c=c, fused=True))
