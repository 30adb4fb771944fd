"""Gemma 4's tower, and the few products that its 12B model has in place of one."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel

from chairlift.checkpoint.tensor import Tensor
from chairlift.checkpoint.views import alternating, reordered, reshaped
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Clamp, Linear, Lookup, Merge, Norm, Op, Patches, Positions
from chairlift.graph.rope import COLUMN, ROW
from chairlift.graph.tower import Tower
from chairlift.models.config import Config, Count, Factor, Size
from chairlift.models.towers.blocks import PIXEL_PRECISION, attend, axial_rope
from chairlift.models.towers.vision import Files, Pixels, Processing, Vision, tower
from chairlift.pictures.tiling import BICUBIC, ToBudget


class Common(BaseModel):
    model_config = Config.model_config

    patch_size: Pixels = 16
    pooling_kernel_size: Count = 3
    rms_norm_eps: Factor = 1e-6


class Gemma4Tower(Common):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    position_embedding_size: Size = 10240
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_parameters: dict[str, Any] | None = None
    use_clipped_linears: bool = False
    standardize: bool = False


class Unified(Common):
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120


class Budgeting(Processing):
    resample: int = BICUBIC
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    do_normalize: Literal[False] = False


def product(b: Builder, x: Op, outputs: int, c: Gemma4Tower, order: list[int] | None = None) -> Op:
    def clamped(x: Op, name: str) -> Op:
        if not c.use_clipped_linears or f"{name}_min" not in b:
            return x
        return Clamp(x, b.tensor(f"{name}_min"), b.tensor(f"{name}_max"))

    weight = b.tensor("linear.weight", outputs, x.width)
    result = Linear(clamped(x, "input"), reordered(weight, order) if order else weight)
    return clamped(result, "output")


def attention(b: Builder, x: Op, c: Gemma4Tower) -> Op:
    """Each half of a head is paired within itself, so its middle quarters change places."""
    size, quarter = c.head_dim, c.head_dim // 4
    rope = axial_rope(size, (c.rope_parameters or {}).get("rope_theta", 100.0), (COLUMN, ROW))
    order = [part * quarter + i for part in (0, 2, 1, 3) for i in range(quarter)]

    def turned(name: str, heads: int) -> Op:
        gain = reordered(b.tensor(f"{name}_norm.weight", size), order)
        return Norm(product(b[f"{name}_proj"], x, heads * size, c, order), size, gain, b.epsilon)

    q, k = turned("q", c.num_attention_heads), turned("k", c.num_key_value_heads)
    v = Norm(product(b["v_proj"], x, k.width, c), size, None, b.epsilon)
    return product(b["o_proj"], attend(q, k, v, size, rope, scale=1.0), x.width, c)


def mlp(b: Builder, x: Op, c: Gemma4Tower) -> Op:
    gate, up = (product(b[name], x, c.intermediate_size, c) for name in ("gate_proj", "up_proj"))
    return product(b["down_proj"], Activate(gate, "gelu") * up, x.width, c)


@tower("gemma4")
def build(b: Builder, files: Files) -> Vision:
    c = Gemma4Tower.model_validate(files.config["vision_config"])
    b, width = replace(b, epsilon=c.rms_norm_eps), c.hidden_size
    patches = Patches(c.patch_size, (0.5,) * 3, (0.5,) * 3, channels_first=False)
    tables = b.tensor(
        "patch_embedder.position_embedding_table", 2, c.position_embedding_size, width
    )
    x: Op = Positions((tables[0], tables[1]))
    x += b.linear("patch_embedder.input_proj", patches, width, min_precision=PIXEL_PRECISION)
    for layer in b.layers(c.num_hidden_layers, "encoder.layers"):
        h = attention(layer["self_attn"], layer.norm("input_layernorm", x), c)
        x += layer.norm("post_attention_layernorm", h)
        h = mlp(layer["mlp"], layer.norm("pre_feedforward_layernorm", x), c)
        x += layer.norm("post_feedforward_layernorm", h)
    x = Merge(x, c.pooling_kernel_size, mean=True) * width**0.5
    if c.standardize:
        x += _in_every_row(b.tensor("std_bias", width), -1.0)
        x *= _in_every_row(b.tensor("std_scale", width), 1.0)
    return _projected(b, x, files)


@tower("gemma4_unified")
def build_unified(b: Builder, files: Files) -> Vision:
    c = Unified.model_validate(files.config["vision_config"])
    b, width, side = replace(b, epsilon=1e-5), c.mm_embed_dim, c.patch_size * c.pooling_kernel_size
    x: Op = Patches(side, (0.0,) * 3, (1.0,) * 3, channels_first=False)
    x = b.linear("patch_dense", b.layer_norm("patch_ln1", x), width, True, PIXEL_PRECISION)
    tables = reshaped(b.tensor("pos_embedding", c.mm_posemb_size, 2, width), -1, width)
    x = b.layer_norm("pos_norm", Positions(alternating(tables)) + b.layer_norm("patch_ln2", x))
    return _projected(replace(b, epsilon=c.rms_norm_eps), x, files)


def _in_every_row(vector: Tensor, scale: float) -> Op:
    return Lookup(reshaped(vector, 1, -1), range(len(vector)), scale, by="part")


def _projected(b: Builder, x: Op, files: Files) -> Vision:
    processing = Budgeting.model_validate(files.processor)
    graph = Tower(b.linear("embedding_projection", Norm(x, x.width, None, b.epsilon), files.width))
    tiling = ToBudget(
        cell=graph.cell,
        resample=processing.resample,
        placeholder="<|image|>",
        token="<|image|>",
        before="<|image>",
        after="<image|>",
        budget=processing.max_soft_tokens,
    )
    return Vision(graph, tiling, stand_in=files.config["text_config"].get("pad_token_id") or 0)
