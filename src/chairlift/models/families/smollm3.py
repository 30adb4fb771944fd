from chairlift.models.family import Config, Family


def rotates(config: Config, layer: int) -> bool:
    if listed := config.get("no_rope_layers"):
        return bool(listed[layer])  # despite the name, 1 means that the layer has RoPE
    return (layer + 1) % config["no_rope_layer_interval"] != 0


def slides(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and not rotates(config, layer)


FAMILY = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    defaults={
        "max_position_embeddings": 32768,
        "no_rope_layer_interval": 4,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    slides=slides,
    rotates=rotates,
)
