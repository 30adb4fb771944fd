"""Gemma 3's tower: SigLIP on one square."""

import math
from dataclasses import replace
from typing import Literal

from chairlift.checkpoint.views import transposed
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Linear, Merge
from chairlift.graph.tower import Tower
from chairlift.models.towers.blocks import Siglip, siglip
from chairlift.models.towers.vision import Files, Processing, Vision, tower
from chairlift.pictures.tiling import BILINEAR, Squashed


class Squashing(Processing):
    resample: int = BILINEAR
    do_pan_and_scan: Literal[False] | None = None


@tower("gemma3")
def build(b: Builder, files: Files) -> Vision:
    c = Siglip.model_validate(files.config["vision_config"])
    processing = Squashing.model_validate(files.processor)
    side, uneven = divmod(c.side, math.isqrt(files.config.get("mm_tokens_per_image", 256)))
    if uneven:
        raise ValueError(f"mm_tokens_per_image does not divide {c.side} patches a side")
    b.pass_over("head")
    pooled = Merge(siglip(b, c, processing), side, mean=True)
    normed = replace(b, epsilon=c.layer_norm_eps, gain_offset=1.0).norm("mm_soft_emb_norm", pooled)
    projection = b.tensor("mm_input_projection_weight", c.hidden_size, files.width)
    graph = Tower(Linear(normed, transposed(projection)))
    tiling = Squashed(
        cell=graph.cell,
        resample=processing.resample,
        placeholder="<start_of_image>",
        token="<image_soft_token>",
        before="\n\n<start_of_image>",
        after="<end_of_image>\n\n",
        side=c.image_size,
    )
    return Vision(graph, tiling)
