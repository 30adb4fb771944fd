from chairlift.models.family import Config, Family


def slides(config: Config, layer: int) -> bool:
    return (layer + 1) % config["sliding_window_pattern"] != 0


FAMILY = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    defaults={
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
        "vocab_size": 262208,
    },
    fixed={"mlp_bias": False},
    qk_norm=True,
    output_norms=True,
    gain_offset=1.0,
    scaled_embedding=True,
    slides=slides,
)
