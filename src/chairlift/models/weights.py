"""Which tensor plays which part in the decoder. Every shape is checked before any is read."""

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from chairlift.errors import ModelError
from chairlift.models.spec import DecoderSpec
from chairlift.models.tensors import STORED_AS, Tensor, list_tensors

Vector = NDArray[np.float32]

_PREFIXES = ("model.", "", "language_model.model.", "model.language_model.")


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Vector | None


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    attention_norm: Vector
    query: Projection
    key: Projection
    value: Projection
    query_norm: Vector | None
    key_norm: Vector | None
    attention_out: Projection
    attention_out_norm: Vector | None
    mlp_norm: Vector
    gate: Projection
    up: Projection
    down: Projection
    mlp_out_norm: Vector | None


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[LayerWeights]
    norm: Vector
    head: Tensor  # the embedding itself, where the two are tied


def find_weights(folder: Path, spec: DecoderSpec) -> Weights:
    return _Finder(folder, spec).weights()


class _Finder:
    def __init__(self, folder: Path, spec: DecoderSpec) -> None:
        self._folder = folder
        self._spec = spec
        self._tensors = list_tensors(folder)
        present = (p for p in _PREFIXES if any(n.startswith(f"{p}layers.") for n in self._tensors))
        self._prefix = next(present, _PREFIXES[0])

    def weights(self) -> Weights:
        spec = self._spec
        names = [f"{self._prefix}embed_tokens.weight", "lm_head.weight"]
        if self._prefix.startswith("language_model."):
            names[1] = "language_model.lm_head.weight"
        if spec.tied:  # either may be left out, and a head that differs is a head of its own
            names = [name for name in names if name in self._tensors] or names
        tables = [self._tensor(name, spec.vocabulary, spec.hidden) for name in names]
        if spec.tied and len(tables) == 2 and tables[0].same_as(tables[1]):
            tables.pop()
        layers = [self._layer(f"{self._prefix}layers.{i}.") for i in range(len(spec.layers))]
        return Weights(tables[0], layers, self._gain(f"{self._prefix}norm"), tables[-1])

    def _layer(self, at: str) -> LayerWeights:
        spec, family = self._spec, self._spec.family
        wide, narrow = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        query, key, value = self._projections(
            f"{at}self_attn.",
            {"q": wide, "k": narrow, "v": narrow},
            "qkv",
            family.qkv_bias or spec.attention_bias,
        )
        both = {"gate": spec.intermediate, "up": spec.intermediate}
        gate, up = self._projections(f"{at}mlp.", both, "gate_up", spec.mlp_bias)
        between = self._gain(f"{at}post_attention_layernorm")
        extra, per_head = family.output_norms, family.qk_norm
        return LayerWeights(
            attention_norm=self._gain(f"{at}input_layernorm"),
            query=query,
            key=key,
            value=value,
            query_norm=self._gain(f"{at}self_attn.q_norm", spec.head_dim) if per_head else None,
            key_norm=self._gain(f"{at}self_attn.k_norm", spec.head_dim) if per_head else None,
            attention_out=self._linear(f"{at}self_attn.o", spec.hidden, wide, spec.attention_bias),
            attention_out_norm=between if extra else None,
            mlp_norm=self._gain(f"{at}pre_feedforward_layernorm") if extra else between,
            gate=gate,
            up=up,
            down=self._linear(f"{at}mlp.down", spec.hidden, spec.intermediate, spec.mlp_bias),
            mlp_out_norm=self._gain(f"{at}post_feedforward_layernorm") if extra else None,
        )

    def _projections(
        self, at: str, sizes: dict[str, int], fused_name: str, bias: bool
    ) -> list[Projection]:
        hidden = self._spec.hidden
        if not self._spec.family.fused:
            return [self._linear(at + name, size, hidden, bias) for name, size in sizes.items()]
        whole = self._tensor(f"{at}{fused_name}_proj.weight", sum(sizes.values()), hidden)
        ranges = zip(accumulate(sizes.values(), initial=0), sizes.values(), strict=False)
        return [Projection(whole.part(first, size), None) for first, size in ranges]

    def _linear(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        return Projection(
            self._tensor(f"{name}_proj.weight", outputs, inputs),
            self._tensor(f"{name}_proj.bias", outputs).read() if bias else None,
        )

    def _gain(self, name: str, width: int | None = None) -> Vector:
        stored = self._tensor(f"{name}.weight", width or self._spec.hidden).read()
        return stored + np.float32(self._spec.family.gain_offset)

    def _tensor(self, name: str, *shape: int) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"the checkpoint in {self._folder} has no tensor {name}")
        if tensor.shape != shape:
            raise ModelError(f"{name} has the shape {tensor.shape}, but config.json means {shape}")
        if tensor.dtype not in STORED_AS:
            raise ModelError(f"{name} is stored as {tensor.dtype}, not as BF16, F16 or F32")
        return tensor
