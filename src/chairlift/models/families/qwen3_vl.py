"""The text part, which is Qwen3 with M-RoPE."""

from chairlift.models.config import Count, Factor, Positions, Size, Switch
from chairlift.models.families import qwen3, qwen3_moe
from chairlift.models.family import family


class Qwen3Vl(qwen3.Qwen3):
    ROPE_SECTIONS = (24, 20, 20)

    max_position_embeddings: Positions = 128000
    rope_theta: Factor | None = 5e5


class Qwen3VlMoe(qwen3_moe.Qwen3Moe):
    ROPE_SECTIONS = (24, 20, 20)

    num_key_value_heads: Count | None = 16
    max_position_embeddings: Positions = 128000
    rope_theta: Factor | None = 5e5
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1408
    norm_topk_prob: Switch = True


family("qwen3_vl_text", "Qwen3VLForConditionalGeneration", Qwen3Vl)(qwen3.build)
family("qwen3_vl_moe_text", "Qwen3VLMoeForConditionalGeneration", Qwen3VlMoe)(qwen3_moe.build)
