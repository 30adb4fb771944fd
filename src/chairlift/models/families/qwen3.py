from chairlift.models.families import qwen2
from chairlift.models.family import Family

FAMILY = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    fixed={"mlp_bias": False},
    qk_norm=True,
    slides=qwen2.slides,
)
