"""A file's RoPE, in the form of transformers' rope_parameters."""

import math

from chairlift.models.gguf.hyperparameters import Hyperparameters, Settings

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_YARN = {"beta_fast": float, "beta_slow": float, "truncate": bool}


def rope_of(h: Hyperparameters) -> Settings:
    dims = h.get("rope.dimension_count", int, h.head_size)
    factor = h.get("rope.scaling.factor", float, h.get("rope.scale_linear", float, 0.0))
    kind = h.get("rope.scaling.type", str, "linear")
    rope: Settings = {
        "rope_theta": h.get("rope.freq_base", float, 1e4),
        "partial_rotary_factor": _turning(dims, h.head_size),
    }
    if not h.get("rope.scaling.finetuned", bool, True) and h.architecture.startswith("granite"):
        raise h.refusal("rope.scaling.finetuned", "true, since Granite has no RoPE otherwise")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise h.refusal("rope.scaling.type", "none, linear, yarn or longrope")
    if factor and not 1e-6 <= factor <= 1e6:
        raise h.refusal("rope.scaling.factor", "from 0.000001 to 1,000,000")
    if kind == "longrope" or any(name in h.tensors for name in ROPE_TENSORS[1:]):
        rope |= {
            "rope_type": "longrope",
            "long_factor": h.divisors("rope_factors_long.weight", dims // 2),
            "short_factor": h.divisors("rope_factors_short.weight", dims // 2),
            "attention_factor": h.get("rope.scaling.attn_factor", float, 1.0),
        }
    elif factor and kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope |= _yarn(h)
    if "rope_freqs.weight" in h.tensors:
        rope["frequency_divisors"] = h.divisors("rope_freqs.weight", dims // 2)
    return rope


def _yarn(h: Hyperparameters) -> Settings:
    stated = {name: key for name in _YARN if (key := f"rope.scaling.yarn_{name}") in h}
    yarn: Settings = {name: h.get(key, _YARN[name]) for name, key in stated.items()}
    # The converter stores either attention_factor, which is the amplitude, or attn_factor, which
    # transformers passes over. An amplitude of YaRN's is never under 1.
    if (amplitude := h.get("rope.scaling.yarn_attn_factor", float, 0.0)) >= 1:
        yarn["attention_factor"] = amplitude
    return yarn


def _turning(dims: int, head_size: int) -> float:
    """The share of a head, rounded up so that its product with the size is not under `dims`."""
    return math.nextafter(dims / max(head_size, 1), math.inf)
