"""One decoder, described by a checkpoint's config.json."""

from dataclasses import dataclass
from typing import Any

from chairlift.errors import ModelError, brief
from chairlift.models.families import FAMILIES
from chairlift.models.family import Config, Family
from chairlift.models.rope import RopeSpec

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu"}

# Each of these changes what the model computes, so ignoring one would give wrong answers.
_NOT_IMPLEMENTED = (
    "quantization_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "attention_chunk_size",
    "clip_qkv",
    "num_experts",
    "num_local_experts",
    "llama_4_scaling_beta",
    "rope_interleaved",
)


@dataclass(frozen=True)
class LayerSpec:
    rope: RopeSpec | None
    window: int | None  # positions that a query sees, its own included


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    family: Family
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    context: int
    epsilon: float
    activation: str
    attention_scale: float
    embedding_scale: float
    attention_bias: bool
    mlp_bias: bool
    tied: bool

    @property
    def layer_weights(self) -> int:
        """Weights in the layers' matrices, which is also the multiply-adds for one token."""
        projected = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate
        return len(self.layers) * self.hidden * projected


def describe(config: Config) -> DecoderSpec:
    try:
        return _describe(config)
    except KeyError as error:
        raise ModelError(f"config.json has no {error.args[0]}") from None
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"config.json has a value that makes no sense: {error}") from None


def _describe(given: Config) -> DecoderSpec:
    family, text = _family(given)
    config = {**_DEFAULTS, **family.defaults, **text, **family.fixed}
    for key in _NOT_IMPLEMENTED:
        if given.get(key) or config.get(key) or (config.get("rope_parameters") or {}).get(key):
            raise ModelError(f"config.json sets {key}, which chairlift does not implement")
    activation = config.get("hidden_activation") or config["hidden_act"]
    if activation not in _ACTIVATIONS:
        raise ModelError(f"the activation {brief(activation)} is not supported")

    def size(key: str, fallback: int | None = None, most: int = 2**17) -> int:
        value = config[key] if fallback is None else config.get(key) or fallback
        if type(value) is not int or not 0 < value <= most:
            raise ModelError(f"{key} in config.json must be from 1 to {most:,}, not {brief(value)}")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads", most=1024)
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads, 256)
    if heads % kv_heads or heads // kv_heads > 64:
        raise ModelError(f"{heads} heads are not {kv_heads} KV heads times a number up to 64")
    positions = size("max_position_embeddings", most=2**24)
    depth = size("num_hidden_layers", most=1024)
    layers = tuple(_layer(family, config, index, head_dim) for index in range(depth))
    return DecoderSpec(
        family=family,
        vocabulary=size("vocab_size", most=2**22),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=layers,
        context=max([positions, *(layer.rope.reach for layer in layers if layer.rope)]),
        epsilon=float(config["rms_norm_eps"]),
        activation=_ACTIVATIONS[activation],
        attention_scale=float(config.get("query_pre_attn_scalar") or head_dim) ** -0.5,
        embedding_scale=hidden**0.5 if family.scaled_embedding else 1.0,
        attention_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
        tied=bool(config.get("tie_word_embeddings")),
    )


def _family(config: Config) -> tuple[Family, Config]:
    """The family and its settings. A model that also sees images keeps those in text_config."""
    names = config.get("architectures") or []
    if config.get("model_type") == "gemma3":
        return FAMILIES["gemma3_text"], config["text_config"]
    family = FAMILIES.get(config.get("model_type", ""))
    if family and (not names or {family.architecture, family.bare_architecture} & set(names)):
        return family, config
    known = ", ".join(family.architecture for family in FAMILIES.values())
    found = names[0] if names and family else f"{config.get('model_type')} ({', '.join(names)})"
    raise ModelError(f"the architecture {brief(found)} is not supported; these are: {known}")


def _layer(family: Family, config: Config, index: int, head_dim: int) -> LayerSpec:
    if listed := config.get("layer_types"):
        kind = listed[index]
    else:
        kind = "sliding_attention" if family.slides(config, index) else "full_attention"
    if kind not in ("sliding_attention", "full_attention"):
        raise ModelError(f"the layer type {brief(kind)} is not supported")
    window = config.get("sliding_window") if kind == "sliding_attention" else None
    if window is not None and (type(window) is not int or window < 1):
        raise ModelError(f"sliding_window in config.json must be positive, not {brief(window)}")
    rope = _rope(config, kind, head_dim) if family.rotates(config, index) else None
    return LayerSpec(rope, window and min(window, 2**24))


def _rope(config: Config, kind: str, head_dim: int) -> RopeSpec:
    """Reads transformers 4's top-level keys, and 5's rope_parameters, nested by layer or not."""
    parameters: Any = config.get("rope_parameters") or {}
    settings: dict[str, Any] = {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
    }
    if kind == "sliding_attention" and "rope_local_base_freq" in config:
        settings |= {"rope_theta": config["rope_local_base_freq"], **parameters.get(kind, {})}
    else:
        settings |= config.get("rope_scaling") or parameters.get(kind, parameters)
    if original := config.get("original_max_position_embeddings"):
        settings["original_max_position_embeddings"] = original
    dims = int(head_dim * settings["partial_rotary_factor"])
    if dims % 2 or not 0 < dims <= head_dim or not settings["rope_theta"] > 1:
        raise ValueError(f"RoPE over {dims} of {head_dim} dimensions, at {settings['rope_theta']}")
    spec = RopeSpec(dims, settings, config["max_position_embeddings"])
    for length in (1, spec.reach):  # any fault shows now, before the weights are fetched
        spec.build(length)
    return spec
