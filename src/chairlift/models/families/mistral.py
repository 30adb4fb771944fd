from chairlift.models.family import Family, always

FAMILY = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    defaults={"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    fixed={"attention_bias": False, "mlp_bias": False},
    slides=always,
)
