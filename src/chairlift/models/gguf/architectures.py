"""What each architecture adds to the config that all have in common."""

from collections.abc import Callable

from chairlift.errors import ModelError
from chairlift.models.gguf.hyperparameters import Hyperparameters, Settings

_SIGMOID = 2


def _windows(h: Hyperparameters, period: int) -> Settings:
    """Unless the file says otherwise, the last layer of each `period` sees everything."""
    window, key = h.get("attention.sliding_window", int, 0), "attention.sliding_window_pattern"
    if h.is_array(key):
        slides = h.array(key, bool, h.depth)
    else:
        period = h.get(key, int, period)
        slides = [not period or (layer + 1) % period != 0 for layer in range(h.depth)]
    types = ["sliding_attention" if window and s else "full_attention" for s in slides]
    return {"sliding_window": window or None, "layer_types": types}


def _one_window(h: Hyperparameters, _: Settings) -> Settings:
    return _windows(h, 0)


def _mixtral(h: Hyperparameters, config: Settings) -> Settings:
    return _experts(h, config) | {"model_type": "mixtral"} if h.has("ffn_gate_inp.weight") else {}


def _mistral3(h: Hyperparameters, config: Settings) -> Settings:
    """The file keeps one of YaRN's two weights. The other is 1 in every published model."""
    rope = {"llama_4_scaling_beta": h.get("attention.temperature_scale", float, 0.0)}
    if weight := h.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": weight}
    return {"rope_parameters": config["rope_parameters"] | rope}


def _smollm3(h: Hyperparameters, _: Settings) -> Settings:
    if (key := "attention.rope_pattern") not in h:
        return {}
    return {"no_rope_layers": list(map(int, h.array(key, bool, h.depth)))}


def _gemma(h: Hyperparameters, config: Settings) -> Settings:
    """Sliding layers have a RoPE of their own, which is never scaled."""
    ropes = {
        "full_attention": config["rope_parameters"],
        "sliding_attention": {"rope_theta": h.get("rope.freq_base_swa", float, 1e4)},
    }
    return _windows(h, 6) | {"rope_parameters": ropes}


def _gemma3(h: Hyperparameters, _: Settings) -> Settings:
    """The file leaves out the scale, which differs only in the largest model."""
    return {"query_pre_attn_scalar": h.width // max(h.heads, 1) if h.depth == 62 else h.head_size}


def _gemma4(h: Hyperparameters, config: Settings) -> Settings:
    """Keys without _swa describe the layers that see everything."""
    sliding_size, types = h.get("attention.key_length_swa", int), config["layer_types"]
    if types[-1] != "full_attention":
        raise h.refusal("attention.sliding_window_pattern", "false for the last layer")
    if h.get("rope.dimension_count_swa", int, sliding_size) != sliding_size:
        raise h.refusal("rope.dimension_count_swa", "the whole head")
    sizes = {"sliding_attention": sliding_size, "full_attention": h.head_size}
    kv_heads, inner = h.each_layer("attention.head_count_kv"), h.each_layer("feed_forward_length")
    shared = h.get("attention.shared_kv_layers", int, 0)
    per_layer = h.get("embedding_length_per_layer_input", int, 0)
    without_v = set(h.layers_without("attn_v.weight")) & set(h.layers_without("attn_qkv.weight"))
    return {
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(types)
        },
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": any(layer < h.depth - shared for layer in without_v),
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": per_layer and len(h.tensor("per_layer_token_embd.weight", 2)),
        "final_logit_softcapping": h.get("final_logit_softcapping", float, 0.0) or None,
        "enable_moe_block": h.has("ffn_gate_inp.weight"),
        "num_experts": h.get("expert_count", int, 0) or None,
        "top_k_experts": h.size("expert_used_count", 0) or None,
        "moe_intermediate_size": h.size("expert_feed_forward_length", 0) or None,
    }


def _experts(h: Hyperparameters, config: Settings) -> Settings:
    return {
        "num_experts": h.get("expert_count", int),
        "num_experts_per_tok": h.size("expert_used_count"),
        "moe_intermediate_size": h.size("expert_feed_forward_length", config["intermediate_size"]),
    }


def _qwen3_moe(h: Hyperparameters, _: Settings) -> Settings:
    return {"norm_topk_prob": h.get("expert_weights_norm", bool, True)}


def _qwen35(h: Hyperparameters, _: Settings) -> Settings:
    heads = h.get("ssm.time_step_rank", int)
    config = {
        "full_attention_interval": h.get("full_attention_interval", int, 4),
        "linear_conv_kernel_dim": h.get("ssm.conv_kernel", int),
        "linear_key_head_dim": h.get("ssm.state_size", int),
        "linear_num_key_heads": h.get("ssm.group_count", int),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": h.get("ssm.inner_size", int) // max(heads, 1),
        "shared_expert_intermediate_size": h.size("expert_shared_feed_forward_length", 1),
        "tiled_value_heads": True,
    }
    if "attention.recurrent_layers" not in h:
        return config
    recurs = h.array("attention.recurrent_layers", bool, h.blocks)[: h.depth]
    return config | {"layer_types": ["linear_attention" if r else "full_attention" for r in recurs]}


def _gpt_oss(h: Hyperparameters, config: Settings) -> Settings:
    return _windows(h, 2) | {
        "intermediate_size": config["moe_intermediate_size"],
        "rope_parameters": {"truncate": False} | config["rope_parameters"],
    }


def _granite(h: Hyperparameters, _: Settings) -> Settings:
    return {
        "embedding_multiplier": h.get("embedding_scale", float, 0.0) or 1.0,
        "attention_multiplier": h.get("attention.scale", float, 0.0) or max(h.head_size, 1) ** -0.5,
        "residual_multiplier": h.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": h.get("logit_scale", float),
    }


def _lfm2(h: Hyperparameters, config: Settings) -> Settings:
    kv_heads = h.each_layer("attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": h.get("shortconv.l_cache", int),
        "conv_bias": h.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(h: Hyperparameters, _: Settings) -> Settings:
    if h.get("expert_gating_func", int) != _SIGMOID:
        raise h.refusal("expert_gating_func", f"{_SIGMOID}, for the sigmoid")
    return {
        "num_dense_layers": h.get("leading_dense_block_count", int, 0),
        "use_expert_bias": h.has("exp_probs_b.bias"),
        "routed_scaling_factor": h.get("expert_weights_scale", float, 0.0) or 1.0,
    }


def _lfm3(h: Hyperparameters, config: Settings) -> Settings:
    windows = _gemma(h, config)
    layers = zip(h.each_layer("attention.head_count_kv"), windows["layer_types"], strict=True)
    return {
        **_lfm2(h, config),
        **windows,
        "layer_types": [kind if heads else "conv" for heads, kind in layers],
        "use_sandwich_norm": h.has("post_ffw_norm.weight"),
        "use_attention_gate": h.has("attn_gate.weight"),
    }


def _bert(h: Hyperparameters, config: Settings) -> Settings:
    """XLM-RoBERTa's too: the converter cuts off the positions that it does not use."""
    if h.get("attention.causal", bool, False):
        raise h.refusal("attention.causal", "false")
    scores = "cls.output.weight" in h.tensors
    if scores and "cls.weight" not in h.tensors:
        raise ModelError(
            "the converter has left out the pooler of this reranker, without which its scores are "
            "wrong: use the model's own folder"
        )
    parts = h.tensors.get("token_types.weight")
    return {
        "architectures": ["BertForSequenceClassification" if scores else "BertModel"],
        "num_labels": 1,
        "layer_norm_eps": config["rms_norm_eps"],
        "type_vocab_size": len(parts) if parts and len(parts.shape) == 2 else 1,
    }


# Each architecture's family, and what it adds to the common keys, in order.
ARCHITECTURES: dict[str, tuple[str, list[Callable[[Hyperparameters, Settings], Settings]]]] = {
    "llama": ("llama", [_one_window, _mixtral]),  # Mistral too
    "mistral3": ("ministral3", [_one_window, _mistral3]),  # Mistral Small 3 too
    "smollm3": ("smollm3", [_smollm3]),
    "phi3": ("phi3", [_one_window]),
    "qwen2": ("qwen2", []),
    "qwen3": ("qwen3", []),
    "qwen3moe": ("qwen3_moe", [_experts, _qwen3_moe]),
    "qwen3vl": ("qwen3_vl_text", []),
    "qwen3vlmoe": ("qwen3_vl_moe_text", [_experts, _qwen3_moe]),
    "qwen35": ("qwen3_5_text", [_qwen35]),
    "qwen35moe": ("qwen3_5_moe_text", [_experts, _qwen35]),
    "gemma3": ("gemma3_text", [_gemma, _gemma3]),
    "gemma4": ("gemma4_text", [_gemma, _gemma4]),
    "gpt-oss": ("gpt_oss", [_experts, _gpt_oss]),
    "granite": ("granite", [_granite]),
    "granitemoe": ("granitemoe", [_experts, _granite]),
    "bert": ("bert", [_bert]),
    "lfm2": ("lfm2", [_lfm2]),
    "lfm2moe": ("lfm2_moe", [_experts, _lfm2, _lfm2_moe]),
    "lfm3": ("lfm3", [_lfm3]),
}
