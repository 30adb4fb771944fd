"""The tower of Qwen3-VL and Qwen3.5, which takes a picture at its own size."""

import math
from functools import reduce
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from chairlift.checkpoint.views import summed
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Concat, Linear, Merge, Op, Positions
from chairlift.graph.rope import COLUMN, ROW
from chairlift.graph.tower import Tower
from chairlift.models.config import Config, Count, Size
from chairlift.models.towers.blocks import PIXEL_PRECISION, attend, axial_rope, patches_for
from chairlift.models.towers.vision import Files, Pixels, Processing, Vision, tower
from chairlift.pictures.tiling import BICUBIC, WithinArea

_BEFORE, _TOKEN, _AFTER = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"


class QwenTower(BaseModel):
    model_config = Config.model_config

    depth: Count = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Count = 16
    patch_size: Pixels = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: Size = 2304
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_parameters: dict[str, Any] | None = None
    deepstack_visual_indexes: list[int] = Field(default=[8, 16, 24])


class Resizing(Processing):
    resample: int = BICUBIC
    size: dict[str, PositiveInt | None] = Field(default={})
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


def merger(b: Builder, x: Op, width: int) -> Op:
    hidden = Activate(b.linear("linear_fc1", x, x.width, bias=True), "erf_gelu")
    return b.linear("linear_fc2", hidden, width, bias=True)


def layers(b: Builder, c: QwenTower, processing: Resizing) -> list[Op]:
    """What each of them gives."""
    width, size, head = c.hidden_size, c.patch_size, c.hidden_size // c.num_heads
    if math.isqrt(c.num_position_embeddings) ** 2 != c.num_position_embeddings:
        raise ValueError(f"{c.num_position_embeddings} positions are no square")
    rope = axial_rope(head, (c.rope_parameters or {}).get("rope_theta", 1e4), (ROW, COLUMN))
    frames = b.tensor("patch_embed.proj.weight", width, 3, c.temporal_patch_size, size, size)
    kernel = summed(frames, axis=2)  # a picture is the same in every frame
    bias = b.tensor("patch_embed.proj.bias", width)
    table = b.tensor("pos_embed.weight", c.num_position_embeddings, width)
    x = Positions((table,)) + Linear(patches_for(size, processing), kernel, bias, PIXEL_PRECISION)
    results = []
    for layer in b.layers(c.depth, "blocks"):
        q, k, v = layer.linears("attn.qkv", layer.layer_norm("norm1", x), *[width] * 3, bias=True)
        x += layer.linear("attn.proj", attend(q, k, v, head, rope), width, bias=True)
        h = layer.linear("mlp.linear_fc1", layer.layer_norm("norm2", x), c.intermediate_size, True)
        x += layer.linear("mlp.linear_fc2", Activate(h, "gelu"), width, bias=True)
        results.append(x)
    return results


@tower("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
def build(b: Builder, files: Files) -> Vision:
    c = QwenTower.model_validate(files.config["vision_config"])
    processing = Resizing.model_validate(files.processor)
    results, side = layers(b, c, processing), c.spatial_merge_size
    parts = [
        merger(b["merger"], Merge(b.layer_norm("merger.norm", results[-1]), side), files.width)
    ]
    # Qwen3-VL's DeepStack: some of the tower's layers are each added to one of the model's first.
    taps = c.deepstack_visual_indexes if files.config["model_type"].startswith("qwen3_vl") else []
    for own, layer in zip(b.layers(len(taps), "deepstack_merger_list"), taps, strict=True):
        if layer < c.depth:
            merged = own.layer_norm("norm", Merge(results[layer], side))
            parts.append(merger(own, merged, files.width))
    graph = Tower(reduce(Concat, parts))
    tiling = WithinArea(
        cell=graph.cell,
        resample=processing.resample,
        placeholder=_BEFORE + _TOKEN + _AFTER,
        token=_TOKEN,
        before=_BEFORE,
        after=_AFTER,
        least_pixels=processing.min_pixels or processing.size.get("shortest_edge") or 2**16,
        most_pixels=processing.max_pixels or processing.size.get("longest_edge") or 2**24,
    )
    return Vision(graph, tiling, len(parts))
