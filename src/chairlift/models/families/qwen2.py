from chairlift.models.family import Config, Family


def slides(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and layer >= config["max_window_layers"]


FAMILY = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
    fixed={"attention_bias": False, "mlp_bias": False},
    qkv_bias=True,
    slides=slides,
)
