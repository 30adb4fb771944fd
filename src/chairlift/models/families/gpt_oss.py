from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from chairlift.checkpoint.tensor import Tensor
from chairlift.checkpoint.views import MXFP4_BLOCK, alternating, from_mxfp4, transposed
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Experts, Logits, Op, Route
from chairlift.models.blocks import attend, experts, pre_norm_decoder, project
from chairlift.models.config import Config, Count, Factor, Mixture, Positions, Switch, Window
from chairlift.models.family import family

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class Mxfp4(BaseModel):
    quant_method: Literal["mxfp4"]


class GptOss(Config, Mixture):
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Positions = 131072
    attention_bias: Switch = True
    rms_norm_eps: Factor = 1e-5
    sliding_window: Window | None = 128
    rope_theta: Factor | None = 150000.0
    num_experts_per_tok: Count = 4
    quantization_config: Mxfp4 | None = None
    swiglu_limit: Annotated[float, Field(ge=7, le=7)] = 7.0  # the kernels have these two built in
    swiglu_alpha: Annotated[float, Field(ge=1.702, le=1.702)] = 1.702

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def rope_settings(self, layer: int) -> dict[str, Any]:
        return super().rope_settings(layer) or _YARN


def attention_with_sinks(b: Builder, x: Op, c: GptOss) -> Op:
    attended = attend(b, c, *project(b, x, c, "qkv", c.attention_bias))
    attended = replace(attended, sinks=b.tensor("sinks", c.num_attention_heads))
    return b.linear("o_proj", attended, x.width, bool(c.attention_bias))


def clamped_experts(mlp: Builder, x: Op, c: GptOss) -> Op:
    """Gates alternate with their values. Matrices are MXFP4, or else stored transposed."""
    b, count, inner = mlp["experts"], c.experts, c.intermediate_size

    def stored(name: str, outputs: int, inputs: int) -> list[tuple[Tensor, ...]]:
        if f"{name}_blocks" not in b:
            whole = b.tensor(name, count, inputs, outputs)
            return [(transposed(whole[expert]),) for expert in range(count)]
        scales = b.codes(f"{name}_scales", count, outputs, inputs // MXFP4_BLOCK)
        blocks = b.codes(f"{name}_blocks", *scales.shape, MXFP4_BLOCK // 2)
        return [(blocks[expert], scales[expert]) for expert in range(count)]

    def matrix(parts: tuple[Tensor, ...]) -> Tensor:
        return from_mxfp4(*parts) if len(parts) == 2 else parts[0]

    gate_up = (
        zip(*map(alternating, parts), strict=True)
        for parts in stored("gate_up_proj", 2 * inner, x.width)
    )
    gate, up = (tuple(map(matrix, half)) for half in zip(*gate_up, strict=True))
    down = tuple(map(matrix, stored("down_proj", x.width, inner)))
    first, second = (
        b.tensor("gate_up_proj_bias", count, 2 * inner),
        b.tensor("down_proj_bias", count, x.width),
    )
    biases = tuple((*alternating(first[expert]), second[expert]) for expert in range(count))
    return Experts(x, route(mlp, x, c), gate, up, down, "clamped", biases)


def separate_experts(mlp: Builder, x: Op, c: GptOss) -> Op:
    """As GGUF has them: each expert with its own gate, up and down."""
    b, inner = mlp["experts"], c.intermediate_size
    biases = tuple(
        (
            b.tensor(f"{expert}.gate_proj.bias", inner),
            b.tensor(f"{expert}.up_proj.bias", inner),
            b.tensor(f"{expert}.down_proj.bias", x.width),
        )
        for expert in range(c.experts)
    )
    return replace(experts(b, x, route(mlp, x, c), c, inner), activation="clamped", biases=biases)


def route(mlp: Builder, x: Op, c: GptOss) -> Route:
    router = mlp.tensor("router.weight", c.experts, x.width)
    return Route(x, router, c.num_experts_per_tok, True, bias=mlp.tensor("router.bias", c.experts))


@family("gpt_oss", "GptOssForCausalLM", GptOss)
def build(b: Builder, c: GptOss) -> Logits:
    mix = separate_experts if "layers.0.mlp.experts.0.up_proj.weight" in b else clamped_experts
    return pre_norm_decoder(b, c, partial(attention_with_sinks, c=c), partial(mix, c=c))
