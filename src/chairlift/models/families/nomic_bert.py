"""BERT's outline with RoPE and a gated MLP. Its first configs have only GPT-2's names for keys."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, model_validator

from chairlift.errors import ModelError
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Op
from chairlift.models.blocks import attend, gated_mlp
from chairlift.models.config import Factor, Positions
from chairlift.models.families.bert import Bert, token_types, words
from chairlift.models.family import family
from chairlift.models.head import classifies

_FIRST_NAMES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "max_trained_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "rotary_emb_fraction": "partial_rotary_factor",
}


class NomicBert(Bert):
    max_position_embeddings: Positions = 2048
    rope_theta: Factor | None = 1e3
    hidden_act: str | None = "silu"

    # Its makers' code has these switches, and no embedder of theirs uses them.
    activation_function: Literal["swiglu"] = "swiglu"
    causal_: Literal[False] = Field(False, alias="causal")
    prenorm: Literal[False] = False
    parallel_block: Literal[False] = False
    use_rms_norm: Literal[False] = False
    rotary_emb_interleaved: Literal[False] = False
    rotary_emb_scale_base: None = None

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | {
            name: given[first] for first, name in _FIRST_NAMES.items() if first in given
        }

    def rope_settings(self, layer: int) -> dict[str, Any]:
        """Dynamic scaling begins past the trained length, which is where the context ends."""
        settings = super().rope_settings(layer)
        if settings.get("rope_type") == "dynamic":
            return settings | {"rope_type": "default"}
        return settings


@family("nomic_bert", "NomicBertModel", NomicBert)
def build(b: Builder, c: NomicBert) -> Op:
    if classifies(c.architectures):
        raise ModelError("a NomicBert that scores pairs is not supported")
    b = replace(b, prefix="", epsilon=c.layer_norm_eps)
    x = b.layer_norm("emb_ln", words(b["embeddings"], c) + token_types(b["embeddings"], c))
    for layer in b.layers(c.num_hidden_layers, "encoder.layers"):
        q, k, v = layer.linears("attn.Wqkv", x, *[c.query_width] * 3)
        x += layer.linear("attn.out_proj", attend(layer, c, q, k, v), x.width)
        x = layer.layer_norm("norm1", x)
        x += gated_mlp(layer["mlp"], x, c, names=("fc12", "fc11", "fc2"))
        x = layer.layer_norm("norm2", x)
    return x
