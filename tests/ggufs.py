"""Tiny GGUF files, laid out as llama.cpp's converter does, under the gguf package's own names."""

import re
import struct
from itertools import product

import checkpoints
import gguf
import numpy as np
from checkpoints import EOS, TEMPLATE, VARIANTS
from tokenizers import pre_tokenizers

Type = gguf.GGMLQuantizationType

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "granitemoehybrid": "granite",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "lfm2_moe": "lfm2moe",
    "gpt_oss": "gpt-oss",
}
# What a file has no key for is set to what its architecture implies.
IMPLIED = {
    "qwen2-window": {"use_sliding_window": False},
    "qwen3_moe-mixed": {"decoder_sparse_step": 1, "mlp_only_layers": []},
    "gemma3": {"query_pre_attn_scalar": 32},
}
# Most rows are then whole blocks of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
WIDE_IF_SET = {
    "moe_intermediate_size": 256,
    "shared_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "linear_value_head_dim": 64,
    "block_multiple_of": 256,
    "hidden_size_per_layer_input": 64,
}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "top_k_experts num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# For the types that the package cannot make: where a block's float16 factors lie, and their ratio.
FACTORS = {
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "IQ4_NL": {0: 1},
    "IQ4_XS": {0: 1},
    "IQ3_XXS": {0: 1},
    "IQ3_S": {0: 1},
}
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "shared_mlp.output_linear.weight": "ffn_down.weight",
    # LFM3's, which the package does not have. The others are as in LFM2.
    "self_attn.g_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
}


def random_model(name, wide=False, **changes):
    """Any of VARIANTS, as far as GGUF can describe it."""
    model_type, settings = VARIANTS[name]
    if wide:
        settings = settings | WIDE | {k: v for k, v in WIDE_IF_SET.items() if settings.get(k)}
    return checkpoints.random_model(model_type, settings | IMPLIED.get(name, {}) | changes)


def write(model, path, dtype="F32", metadata=None, tensors=None, fused=False, per_split=0):
    """Returns the first file. The model is left with the file's own values, as its oracle.

    `dtype` is that of the matrices, or a function of their names. Rows that are no whole blocks
    fall back to Q8_0, and then to F32. `metadata` and `tensors` add, replace or, by None, remove.
    """
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    keys, stored = _hyperparameters(model, architecture)
    for name, values, places in _converted(model, architecture, fused):
        kind = "F32"
        if places.ndim > 1 and not re.search(r"gate_inp|conv1d|conv\.conv|bias", name):
            wanted = (dtype(name) if callable(dtype) else dtype, "Q8_0", "F32")
            kind = next(
                k for k in wanted if places.shape[-1] % gguf.GGML_QUANT_SIZES[Type[k]][0] == 0
            )
        data = values[places]
        if name.endswith("ssm_a"):
            data = -np.exp(data)
        elif architecture.startswith(("gemma3", "qwen35")) and re.search(r"(?<!ssm)_norm\.", name):
            data = data + 1
        elif kind != "F32":
            data = quantised(data, kind)
            values[places] = gguf.dequantize(data, Type[kind])
        stored[name] = data, kind
    layers = range(model.config.num_hidden_layers * fused)
    for layer, whole, suffix in product(layers, FUSED, ("weight", "bias")):
        names = [f"blk.{layer}.{part}.{suffix}" for part in FUSED[whole]]
        if all(name in stored for name in names):
            parts, kinds = zip(*map(stored.pop, names), strict=True)
            stored[f"blk.{layer}.{whole}.{suffix}"] = np.concatenate(parts), kinds[0]
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    keys |= byte_vocabulary(model.config.vocab_size) | (metadata or {})
    return write_raw(path, architecture, keys, stored | (tensors or {}), per_split)


class _Writer(gguf.GGUFWriter):
    """The package's refuses an empty array, and a vocabulary of bytes has no merges."""

    def _pack_val(self, value, kind, add_vtype, sub_type=None):
        if isinstance(value, list) and not value:
            return struct.pack("<IIQ", kind, gguf.GGUFValueType.STRING, 0)
        return super()._pack_val(value, kind, add_vtype, sub_type)


def write_raw(path, architecture, metadata, tensors, per_split=0):
    writer = _Writer(path, architecture, split_max_tensors=per_split)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, entry in tensors.items():
        if entry is not None:
            writer.add_tensor(name, entry[0], raw_dtype=Type[entry[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def quantised(values, kind):
    """The package's own blocks, or else random ones with the same spread."""
    if kind not in FACTORS:
        return gguf.quantize(values, Type[kind])
    count, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    rng = np.random.default_rng(int(abs(values.flat[0]) * 1e9))
    blocks = rng.integers(0, 256, (values.size // count, size), np.uint8)

    def scaled(scales):
        for at, ratio in FACTORS[kind].items():
            blocks[:, at : at + 2] = (scales * ratio).astype("<f2").view(np.uint8)
        return blocks.reshape(*values.shape[:-1], -1)

    scales = rng.uniform(0.5, 1.5, (len(blocks), 1))
    return scaled(scales * values.std() / gguf.dequantize(scaled(scales), Type[kind]).std())


def byte_vocabulary(size):
    """That of `checkpoints.save`."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<eos>"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{i}]" for i in range(len(tokens), size)],
        "tokenizer.ggml.token_type": [1] * EOS + [3] + [5] * (size - len(tokens)),
        "tokenizer.ggml.merges": [],
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": TEMPLATE,
    }


def _hyperparameters(model, architecture):
    """The architecture's keys, and the tensors that describe its RoPE."""
    c, keys, divisors = model.config.to_dict(), {}, {}
    for key, names in KEYS.items():
        keys[key] = next((c[name] for name in names.split() if c.get(name) is not None), None)
    head = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    types, rope = c.get("layer_types") or [], c["rope_parameters"]
    if architecture.startswith(("gemma", "lfm3")):
        keys["attention.sliding_window_pattern"] = [t == "sliding_attention" for t in types]
        keys["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    dims = int(head * rope.get("partial_rotary_factor", 1))
    if architecture == "gemma4":
        layers = model.model.layers
        keys["attention.key_length_swa"] = head
        keys["attention.key_length"] = layers[-1].self_attn.head_dim
        keys["feed_forward_length"] = [layer.mlp.up_proj.out_features for layer in layers]
        groups = [layer.self_attn.num_key_value_groups for layer in layers]
        keys["attention.head_count_kv"] = [c["num_attention_heads"] // each for each in groups]
    elif architecture.startswith("lfm"):
        keys["attention.head_count_kv"] = [c["num_key_value_heads"] * (t != "conv") for t in types]
        keys["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
        keys["expert_gating_func"] = 2 if architecture == "lfm2moe" else None
    elif architecture == "smollm3":
        keys["attention.rope_pattern"] = [bool(each) for each in c["no_rope_layers"]]
    elif architecture.startswith("qwen35"):
        keys["attention.recurrent_layers"] = [t == "linear_attention" for t in types]
        keys["ssm.inner_size"] = c["linear_num_value_heads"] * c["linear_value_head_dim"]
    if rope["rope_type"] == "proportional":
        dims = keys["attention.key_length"]
        turning = int(dims * rope["partial_rotary_factor"] / 2)
        divisors["rope_freqs"] = [1] * turning + [1e30] * (dims // 2 - turning)
    keys["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
    keys |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": dims}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, dims, 2) / dims)
        divisors["rope_freqs"] = plain / model.model.rotary_emb.inv_freq.numpy()
    else:
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.yarn_truncate"] = rope.get("truncate")
        keys["rope.scaling.yarn_attn_factor"] = rope.get(
            "attention_factor", rope.get("attn_factor")
        )
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        divisors = {f"rope_factors_{kind}": rope[f"{kind}_factor"] for kind in ("long", "short")}
    return keys, {f"{name}.weight": (np.float32(v), "F32") for name, v in divisors.items()}


def _converted(model, architecture, fused):
    """Each stored name, with a parameter's flat values and the places of the stored ones in them."""
    c = model.config
    known = architecture.replace("lfm3", "lfm2")
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(arch, c.num_hidden_layers)
    for name, tensor in checkpoints.stored_tensors(model):
        values = tensor.detach().numpy().reshape(-1)
        places = np.arange(values.size).reshape(tensor.shape)
        layer, own = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)", name).groups()
        if experts := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", name):
            if architecture == "gpt-oss" and not experts[2]:
                places = places.swapaxes(1, 2)
            parts = {experts[1]: places}
            if experts[1] == "gate_up" and architecture == "gpt-oss":
                parts = {"gate": places[:, ::2], "up": places[:, 1::2]}
            elif experts[1] == "gate_up" and not fused:
                parts = dict(zip(("gate", "up"), np.split(places, 2, 1), strict=True))
            for part, each in parts.items():
                yield (
                    f"blk.{layer}.ffn_{part}_exps.{'bias' if experts[2] else 'weight'}",
                    values,
                    each,
                )
            continue
        if own == "shared_mlp.input_linear.weight":
            for part, each in zip(("gate", "up"), np.split(places, 2), strict=True):
                yield f"blk.{layer}.ffn_{part}.weight", values, each
            continue
        if re.match("llama|mistral3|smollm3|granite", architecture) and re.search("[qk]_proj", own):
            heads = c.num_attention_heads if "q_proj" in own else c.num_key_value_heads
            places = _swapped(places, heads, 2, -1)
        if own.startswith("linear_attn") and "norm" not in own:
            places = _tiled(places, own, c)
        stored = (
            f"blk.{layer}.{NAMES[own]}"
            if own in NAMES
            else names.get_name(name, (".weight", ".bias"))
        )
        if architecture == "lfm3":
            stored = stored.replace("token_embd_norm", "output_norm")
        yield stored, values, np.atleast_1d(places.squeeze())


def _swapped(places, runs, outer, inner):
    """In each of the `runs` of rows, the outer index becomes the inner one."""
    return places.reshape(runs, outer, inner, places[0].size).swapaxes(1, 2).reshape(places.shape)


def _tiled(places, name, c):
    """Value heads take the key heads in turn."""
    if "out_proj" in name:
        return _tiled(places.T, "", c).T
    keys = 2 * c.linear_num_key_heads * c.linear_key_head_dim if re.search("qkv|conv", name) else 0
    by_head = _swapped(
        places[keys:].reshape(c.linear_num_value_heads, -1), 1, c.linear_num_key_heads, -1
    )
    return np.concatenate([places[:keys], by_head.reshape(places[keys:].shape)])
