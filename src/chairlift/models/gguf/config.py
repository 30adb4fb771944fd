"""From a file's metadata to the config that its family reads."""

import re
from collections.abc import Mapping
from typing import Any

from chairlift.errors import ModelError, brief
from chairlift.models.gguf.architectures import ARCHITECTURES
from chairlift.models.gguf.hyperparameters import Hyperparameters, Settings
from chairlift.models.gguf.metadata import Keys
from chairlift.models.gguf.rope import rope_of
from chairlift.models.similar import suggestion

# These only repeat the shapes of tensors, which are checked. Text has one position in all sections.
_REDUNDANT = re.compile(
    r"vocab_size|attention\.value_length(_swa)?|(expert_(shared_)?)?feed_forward_length|ssm\.\w+"
    r"|rope\.dimension_sections|full_attention_interval|classifier\.output_labels|n_deepstack_layers"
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
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
}
_ONLY_FROM_FOLDERS = {
    "nomic-bert": "nomic-ai/nomic-embed-text-v1.5",
    "modern-bert": "nomic-ai/modernbert-embed-base",
    "gemma-embedding": "google/embeddinggemma-300m",
}


def _unsupported(architecture: str, metadata: Mapping[str, Any]) -> ModelError:
    fault = f"the architecture {brief(architecture)} is not supported"
    if original := _ONLY_FROM_FOLDERS.get(architecture):
        return ModelError(f"{fault} as GGUF: use the model's own folder, such as {original}")
    embeds = f"{architecture}.pooling_type" in metadata
    config = {
        "architectures": ["Model" if embeds else "ForCausalLM"],
        "hidden_size": metadata.get(f"{architecture}.embedding_length"),
    }
    return ModelError(f"{fault}. {suggestion(config)}")


def architecture_of(metadata: Mapping[str, Any]) -> str:
    general = Keys(metadata, "general")
    if general.get("type", str, "model") != "model":
        raise general.refusal("type", "model")
    if (architecture := general.get("architecture", str)) not in ARCHITECTURES:
        raise _unsupported(architecture, metadata)
    if Keys(metadata, "prism.hadamard").unread:  # the tensors look like any others
        raise ModelError(
            "its weights are stored rotated (prism.hadamard), which chairlift does not implement"
        )
    return architecture


def config_of(h: Hyperparameters) -> Settings:
    model_type, particulars = ARCHITECTURES[h.architecture]
    norm = "layer_norm" if h.encodes else "layer_norm_rms"
    config = {
        "model_type": model_type,
        "vocab_size": len(h.tensor("token_embd.weight", 2)),
        "hidden_size": h.width,
        "intermediate_size": h.size("feed_forward_length", 1),  # some have no dense MLP
        "num_hidden_layers": h.depth,
        "num_attention_heads": h.heads,
        "num_key_value_heads": h.size("attention.head_count_kv", h.heads),
        "head_dim": h.head_size,
        "max_position_embeddings": h.get("context_length", int),
        "rms_norm_eps": h.get(f"attention.{norm}_epsilon", float),
        "tie_word_embeddings": "output.weight" not in h.tensors,
        "attention_bias": h.has("attn_output.bias"),
        "mlp_bias": h.has("ffn_down.bias"),
        "rope_parameters": rope_of(h),
        "original_max_position_embeddings": h.get("rope.scaling.original_context_length", int, 0)
        or None,
    }
    for add in particulars:
        config |= add(h, config)
    for key, value in h.unread.items():
        if value not in _NEUTRAL.get(key, (0,)) and not _REDUNDANT.fullmatch(key):
            raise ModelError(
                f"{brief(h.prefix + key)} is {brief(value)}, which chairlift does not implement"
            )
    return config


def sampling_of(metadata: Mapping[str, Any]) -> Settings:
    """In the form of generation_config.json."""
    found = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    return found | {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens")}
