"""From a file's metadata to the config that its family reads."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from chairlift.checkpoint.gguf import Header
from chairlift.checkpoint.tensor import Tensor
from chairlift.errors import ModelError, brief
from chairlift.models.gguf.metadata import Keys

Settings = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

# These only repeat the shapes of tensors, which are checked. Text has one position in all sections.
_REDUNDANT = re.compile(
    r"vocab_size|attention\.value_length(_swa)?|(expert_(shared_)?)?feed_forward_length|ssm\.\w+"
    r"|rope\.dimension_sections|full_attention_interval|classifier\.output_labels"
)
# The values at which a key that no family reads changes nothing. For any other key that is 0.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "expert_gating_func": (0, 1),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
_SIGMOID = 2
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class Decoder(Keys):
    """An architecture's keys, with what only its tensors show. An `outline` has no values yet."""

    def __init__(self, header: Header, outline: bool) -> None:
        general = Keys(header.metadata, "general")
        if general.get("type", str, "model") != "model":
            raise general.refusal("type", "model")
        self.architecture = general.get("architecture", str)
        if self.architecture not in _ARCHITECTURES:
            raise ModelError(
                f"the architecture {brief(self.architecture)} is not supported; these are: "
                + ", ".join(sorted(_ARCHITECTURES))
            )
        super().__init__(header.metadata, self.architecture)
        self.tensors, self._outline = header.tensors, outline
        self.encodes = self.architecture == "bert"
        self.blocks = self.get("block_count", int)
        self.depth = self.blocks - self.get("nextn_predict_layers", int, 0)
        if not 0 < self.depth <= self.blocks <= 1024:
            raise self.refusal("block_count", "from 1 to 1,024")
        self.width = self.get("embedding_length", int)
        self.heads = self.size("attention.head_count")
        self.head_size = self.get("attention.key_length", int, self.width // max(self.heads, 1))

    def each_layer(self, key: str, default: int | None = None) -> list[int]:
        if self.is_array(key):
            return self.array(key, int, self.blocks)[: self.depth]
        return [self.get(key, int, default)] * self.depth

    def size(self, key: str, default: int | None = None) -> int:
        """Of the layers that have this part. One that differs is found out by its tensors."""
        return next(filter(None, self.each_layer(key, default)), 0)

    def has(self, part: str) -> bool:
        return any(name.endswith(f".{part}") for name in self.tensors)

    def layers_without(self, part: str) -> list[int]:
        return [layer for layer in range(self.depth) if f"blk.{layer}.{part}" not in self.tensors]

    def tensor(self, name: str, rank: int) -> Tensor:
        if (found := self.tensors.get(name)) is None or len(found.shape) != rank:
            raise ModelError(f"there is no tensor {name} of rank {rank}")
        return found

    def divisors(self, name: str, count: int) -> list[float]:
        if len(tensor := self.tensor(name, 1)) != count or count > 512:
            raise ModelError(
                f"{name} has {len(tensor):,} values, for {count:,} pairs of dimensions"
            )
        values = [1.0] * count if self._outline else tensor.read().tolist()
        if not all(value > 1e-6 for value in values):
            raise ModelError(f"{name} has a value that is not positive")
        return [math.inf if value > 1e29 else value for value in values]  # which never turn


def config_of(d: Decoder) -> Settings:
    model_type, particulars = _ARCHITECTURES[d.architecture]
    config = {
        "model_type": model_type,
        "vocab_size": len(d.tensor("token_embd.weight", 2)),
        "hidden_size": d.width,
        "intermediate_size": d.size("feed_forward_length", 1),  # some have no dense MLP
        "num_hidden_layers": d.depth,
        "num_attention_heads": d.heads,
        "num_key_value_heads": d.size("attention.head_count_kv", d.heads),
        "head_dim": d.head_size,
        "max_position_embeddings": d.get("context_length", int),
        "rms_norm_eps": d.get(f"attention.layer_norm{'_rms' * (not d.encodes)}_epsilon", float),
        "tie_word_embeddings": "output.weight" not in d.tensors,
        "attention_bias": d.has("attn_output.bias"),
        "mlp_bias": d.has("ffn_down.bias"),
        "rope_parameters": _rope(d),
        "original_max_position_embeddings": d.get("rope.scaling.original_context_length", int, 0)
        or None,
    }
    for add in particulars:
        config |= add(d, config)
    for key, value in d.unread.items():
        if value not in _NEUTRAL.get(key, (0,)) and not _REDUNDANT.fullmatch(key):
            raise ModelError(
                f"{brief(d.prefix + key)} is {brief(value)}, which chairlift does not implement"
            )
    return config


def sampling_of(metadata: Mapping[str, Any]) -> Settings:
    """In the form of generation_config.json."""
    return {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}


def _turning(dims: int, head_size: int) -> float:
    """The share of a head, rounded up so that its product with the size is not under `dims`."""
    return math.nextafter(dims / max(head_size, 1), math.inf)


def _rope(d: Decoder) -> Settings:
    dims = d.get("rope.dimension_count", int, d.head_size)
    factor = d.get("rope.scaling.factor", float, 0.0)
    kind = d.get("rope.scaling.type", str, "linear")
    rope: Settings = {
        "rope_theta": d.get("rope.freq_base", float, 1e4),
        "partial_rotary_factor": _turning(dims, d.head_size),
    }
    if not d.get("rope.scaling.finetuned", bool, True) and d.architecture.startswith("granite"):
        raise d.refusal("rope.scaling.finetuned", "true, since Granite has no RoPE otherwise")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise d.refusal("rope.scaling.type", "none, linear, yarn or longrope")
    if factor and not 1e-6 <= factor <= 1e6:
        raise d.refusal("rope.scaling.factor", "from 0.000001 to 1,000,000")
    if kind == "longrope" or any(name in d.tensors for name in ROPE_TENSORS[1:]):
        rope |= {
            "rope_type": "longrope",
            "long_factor": d.divisors("rope_factors_long.weight", dims // 2),
            "short_factor": d.divisors("rope_factors_short.weight", dims // 2),
            "attention_factor": d.get("rope.scaling.attn_factor", float, 1.0),
        }
    elif factor and kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    for theirs, ours in _YARN.items():
        if kind == "yarn" and (key := f"rope.scaling.yarn_{theirs}") in d:
            rope[ours] = d.get(key, float)
    if "rope_freqs.weight" in d.tensors:
        rope["frequency_divisors"] = d.divisors("rope_freqs.weight", dims // 2)
    return rope


def _windows(d: Decoder, period: int) -> Settings:
    """Unless the file says otherwise, the last layer of each `period` sees everything."""
    window, key = d.get("attention.sliding_window", int, 0), "attention.sliding_window_pattern"
    if d.is_array(key):
        slides = d.array(key, bool, d.depth)
    else:
        period = d.get(key, int, period)
        slides = [not period or (layer + 1) % period != 0 for layer in range(d.depth)]
    types = ["sliding_attention" if window and s else "full_attention" for s in slides]
    return {"sliding_window": window or None, "layer_types": types}


def _one_window(d: Decoder, _: Settings) -> Settings:
    return _windows(d, 0)


def _gemma(d: Decoder, config: Settings) -> Settings:
    """Sliding layers have a RoPE of their own, which is never scaled."""
    ropes = {
        "full_attention": config["rope_parameters"],
        "sliding_attention": {"rope_theta": d.get("rope.freq_base_swa", float, 1e4)},
    }
    return _windows(d, 6) | {"rope_parameters": ropes}


def _gemma3(d: Decoder, _: Settings) -> Settings:
    """The file leaves out the scale, which differs only in the largest model."""
    return {"query_pre_attn_scalar": d.width // max(d.heads, 1) if d.depth == 62 else d.head_size}


def _gemma4(d: Decoder, config: Settings) -> Settings:
    """Keys without _swa describe the layers that see everything."""
    sliding_size, types = d.get("attention.key_length_swa", int), config["layer_types"]
    if types[-1] != "full_attention":
        raise d.refusal("attention.sliding_window_pattern", "false for the last layer")
    if d.get("rope.dimension_count_swa", int, sliding_size) != sliding_size:
        raise d.refusal("rope.dimension_count_swa", "the whole head")
    sizes = {"sliding_attention": sliding_size, "full_attention": d.head_size}
    kv_heads, inner = d.each_layer("attention.head_count_kv"), d.each_layer("feed_forward_length")
    shared = d.get("attention.shared_kv_layers", int, 0)
    without_v = set(d.layers_without("attn_v.weight")) & set(d.layers_without("attn_qkv.weight"))
    return {
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(types)
        },
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": any(layer < d.depth - shared for layer in without_v),
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": d.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": len(d.tensors.get("per_layer_token_embd.weight", ())),
        "final_logit_softcapping": d.get("final_logit_softcapping", float, 0.0) or None,
        "enable_moe_block": d.has("ffn_gate_inp.weight"),
        "num_experts": d.get("expert_count", int, 0) or None,
        "top_k_experts": d.size("expert_used_count", 0) or None,
        "moe_intermediate_size": d.size("expert_feed_forward_length", 0) or None,
    }


def _experts(d: Decoder, config: Settings) -> Settings:
    return {
        "num_experts": d.get("expert_count", int),
        "num_experts_per_tok": d.size("expert_used_count"),
        "moe_intermediate_size": d.size("expert_feed_forward_length", config["intermediate_size"]),
    }


def _qwen3_moe(d: Decoder, _: Settings) -> Settings:
    return {"norm_topk_prob": d.get("expert_weights_norm", bool, True)}


def _qwen35(d: Decoder, _: Settings) -> Settings:
    heads = d.get("ssm.time_step_rank", int)
    config = {
        "full_attention_interval": d.get("full_attention_interval", int, 4),
        "linear_conv_kernel_dim": d.get("ssm.conv_kernel", int),
        "linear_key_head_dim": d.get("ssm.state_size", int),
        "linear_num_key_heads": d.get("ssm.group_count", int),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": d.get("ssm.inner_size", int) // max(heads, 1),
        "shared_expert_intermediate_size": d.size("expert_shared_feed_forward_length", 1),
        "tiled_value_heads": True,
    }
    if "attention.recurrent_layers" not in d:
        return config
    recurs = d.array("attention.recurrent_layers", bool, d.blocks)[: d.depth]
    return config | {"layer_types": ["linear_attention" if r else "full_attention" for r in recurs]}


def _gpt_oss(d: Decoder, config: Settings) -> Settings:
    return _windows(d, 2) | {
        "intermediate_size": config["moe_intermediate_size"],
        "rope_parameters": config["rope_parameters"] | {"truncate": False},
    }


def _granite(d: Decoder, _: Settings) -> Settings:
    return {
        "embedding_multiplier": d.get("embedding_scale", float, 0.0) or 1.0,
        "attention_multiplier": d.get("attention.scale", float, 0.0) or max(d.head_size, 1) ** -0.5,
        "residual_multiplier": d.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": d.get("logit_scale", float),
    }


def _lfm2(d: Decoder, config: Settings) -> Settings:
    kv_heads = d.each_layer("attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": d.get("shortconv.l_cache", int),
        "conv_bias": d.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _bert(d: Decoder, config: Settings) -> Settings:
    """XLM-RoBERTa's too: the converter cuts off the positions that it does not use."""
    if d.get("attention.causal", bool, False):
        raise d.refusal("attention.causal", "false")
    scores = "cls.output.weight" in d.tensors
    if scores and "cls.weight" not in d.tensors:
        raise ModelError(
            "the converter has left out the pooler of this reranker, without which its scores are "
            "wrong: use the model's own folder"
        )
    parts = d.tensors.get("token_types.weight")
    return {
        "architectures": ["BertForSequenceClassification" if scores else "BertModel"],
        "num_labels": 1,
        "layer_norm_eps": config["rms_norm_eps"],
        "type_vocab_size": len(parts) if parts and len(parts.shape) == 2 else 1,
    }


def _lfm2_moe(d: Decoder, _: Settings) -> Settings:
    if d.get("expert_gating_func", int) != _SIGMOID:
        raise d.refusal("expert_gating_func", f"{_SIGMOID}, for the sigmoid")
    return {
        "num_dense_layers": d.get("leading_dense_block_count", int, 0),
        "use_expert_bias": d.has("exp_probs_b.bias"),
        "routed_scaling_factor": d.get("expert_weights_scale", float, 0.0) or 1.0,
    }


# Each architecture's family, and what it adds to the common keys, in order.
_ARCHITECTURES: dict[str, tuple[str, list[Callable[[Decoder, Settings], Settings]]]] = {
    "llama": ("llama", [_one_window]),  # Mistral too
    "smollm3": ("smollm3", []),
    "phi3": ("phi3", [_one_window]),
    "qwen2": ("qwen2", []),
    "qwen3": ("qwen3", []),
    "qwen3moe": ("qwen3_moe", [_experts, _qwen3_moe]),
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
}
