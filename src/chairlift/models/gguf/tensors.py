"""From a file's tensors to the ones that its family asks for, undoing what the converter did."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from chairlift.checkpoint.tensor import Tensor
from chairlift.checkpoint.views import computed, unpaired
from chairlift.errors import ModelError, brief
from chairlift.models.gguf.hyperparameters import Hyperparameters
from chairlift.models.gguf.rope import ROPE_TENSORS

_MLP = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}


def _mlps(mlp: str, experts: str, names: dict[str, str] = _MLP) -> dict[str, str]:
    dense = {f"ffn_{theirs}": f"{mlp}.{ours}" for theirs, ours in names.items()}
    return dense | {
        f"ffn_{theirs}_exps": f"{experts}.{{}}.{ours}" for theirs, ours in names.items()
    }


# A name without .weight or .bias keeps its own. Those of a layer leave out the layer.
_LLAMA = _mlps("mlp", "mlp.experts") | {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "cls.output.weight": "answers",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = {
    **_GEMMA,
    **_mlps("mlp", "experts"),
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_QWEN35 = {
    **{f"ffn_{theirs}_shexp": f"mlp.shared_expert.{ours}" for theirs, ours in _MLP.items()},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_LFM2 = {
    **_mlps("feed_forward", "feed_forward.experts", _NUMBERED),
    **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
    "token_embd_norm": "model.embedding_norm",
    "output_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_LFM3 = _LFM2 | {
    **{part: _LLAMA[part] for part in ("attn_q_norm", "attn_k_norm", "attn_output")},
    "attn_gate": "self_attn.g_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
_GRANITE_MOE = _mlps("mlp", "block_sparse_moe.experts") | {
    "ffn_gate_inp": "block_sparse_moe.router"
}
_BERT = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    **{f"attn_{name[0]}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
    "cls": "bert.pooler.dense",
    "cls.output": "classifier",
}
_UNLIKE_LLAMA = {
    "llama": {
        f"ffn_{theirs}_exps": f"mlp.experts.{{}}.{ours}" for theirs, ours in _NUMBERED.items()
    },
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma3": _GEMMA,
    "gemma4": _GEMMA4,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "gpt-oss": {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
    "granitemoe": _GRANITE_MOE,
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "lfm3": _LFM3,
}
_ROTATED_PAIRS_ARE_NEIGHBOURS = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
_GAINS_INCLUDE_ONE = ("gemma3", "qwen35", "qwen35moe")

_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.*?)(\.weight|\.bias|)", re.S)


def tensors_of(h: Hyperparameters) -> dict[str, Tensor]:
    names = _BERT if h.encodes else _LLAMA | _UNLIKE_LLAMA.get(h.architecture, {})
    layers, found = "encoder.layer" if h.encodes else "model.layers", {}
    for stored, whole in h.tensors.items():
        layer, fused, suffix = _NAME.fullmatch(stored).groups()  # type: ignore[union-attr]
        if stored in ROPE_TENSORS or (layer and h.depth <= int(layer) < h.blocks):
            continue  # the config has those, and these layers only guess further tokens
        prefix = f"{layers}.{layer}." if layer else ""
        for part, expert, tensor in _pieces(h, layer, fused, suffix, whole):
            name = names.get(part + suffix) or (part in names and names[part] + suffix)
            if not name or (name := prefix + name.format(expert)) in found:
                raise ModelError(f"the tensor {brief(stored)} has no place in {h.architecture}")
            found[name] = _restored(h, part, suffix, tensor)
    return found


def _pieces(
    h: Hyperparameters, layer: str | None, part: str, suffix: str, tensor: Tensor
) -> Iterator[tuple[str, int | None, Tensor]]:
    """A tensor may hold all experts, or several projections."""
    output = h.tensors.get(f"blk.{layer}.attn_output.weight")
    if part.endswith("_exps"):
        if len(tensor.shape) != (3 if suffix == ".weight" else 2) or len(tensor) > 1024:
            raise _misshapen(part, tensor)
        for expert in range(len(tensor)):
            piece = tensor[expert]
            if part == "ffn_gate_up_exps":
                gate, up = _cut(part, piece, len(piece) // 2)
                yield from [("ffn_gate_exps", expert, gate), ("ffn_up_exps", expert, up)]
            else:
                yield part, expert, piece
    elif part == "attn_qkv" and output and h.architecture != "phi3":
        queries = output.shape[-1] * (2 if h.architecture.startswith("qwen35") else 1)  # and gates
        keys, odd = divmod(len(tensor) - queries, 2)
        if odd or keys < 1:
            raise _misshapen(part, tensor)
        for name, piece in zip("qkv", tensor.split(queries, keys, keys), strict=True):
            yield f"attn_{name}", None, piece
    elif part == "attn_qkv_gate":
        qkv, gate = _cut(part, tensor, len(tensor) - h.get("ssm.inner_size", int))
        yield from [("attn_qkv", None, qkv), ("attn_gate", None, gate)]
    elif part == "ssm_beta_alpha":
        beta, alpha = _cut(part, tensor, len(tensor) // 2)
        yield from [("ssm_beta", None, beta), ("ssm_alpha", None, alpha)]
    else:
        yield part, None, tensor


def _cut(part: str, tensor: Tensor, row: int) -> list[Tensor]:
    if not 0 < row < len(tensor):
        raise _misshapen(part, tensor)
    return tensor.split(row, len(tensor) - row)


def _restored(h: Hyperparameters, part: str, suffix: str, tensor: Tensor) -> Tensor:
    if part in ("attn_q", "attn_k") and h.architecture in _ROTATED_PAIRS_ARE_NEIGHBOURS:
        return unpaired(tensor, h.head_size)
    if part.endswith("_norm") and part != "ssm_norm" and h.architecture in _GAINS_INCLUDE_ONE:
        return computed(tensor, lambda gains: gains - 1)
    if part == "ssm_a":
        return computed(tensor, lambda rates: np.log(np.maximum(-rates, np.float32(1e-37))))
    # Dimensions of size 1 are not stored.
    if part in ("ssm_conv1d", "shortconv.conv") and len(tensor.shape) == 2:
        return replace(tensor, shape=(len(tensor), 1, tensor.shape[1]))
    if part in ("ffn_gate_inp_shexp", "token_types", "cls.output") and suffix == ".weight":
        return replace(tensor, shape=(1, len(tensor))) if len(tensor.shape) == 1 else tensor
    return tensor


def _misshapen(part: str, tensor: Tensor) -> ModelError:
    return ModelError(f"a tensor {brief(part)} cannot have the shape {tensor.shape}")
