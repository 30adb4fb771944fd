from chairlift.models.family import Family, always

FAMILY = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    defaults={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    fixed={"attention_bias": False, "mlp_bias": False},
    fused=True,
    slides=always,
)
