"""SmolVLM's tower: SigLIP on each square of a picture."""

from typing import Literal

from chairlift.graph.builder import Builder
from chairlift.graph.ops import Merge
from chairlift.graph.tower import Tower
from chairlift.models.config import Count, Size
from chairlift.models.towers.blocks import Siglip, siglip
from chairlift.models.towers.vision import Files, Pixels, Processing, Vision, tower
from chairlift.pictures.tiling import LANCZOS, Split

_AROUND = "<fake_token_around_image>"


class Idefics3(Siglip):
    hidden_size: Size = 1152
    num_attention_heads: Count = 16
    patch_size: Pixels = 32
    scale_factor: Count = 2


class Splitting(Processing):
    resample: int = LANCZOS
    size: dict[Literal["longest_edge"], Pixels] | None = None
    do_image_splitting: bool = True


@tower("idefics3", "smolvlm")
def build(b: Builder, files: Files) -> Vision:
    scale = {"scale_factor": files.config.get("scale_factor", 2)}
    c = Idefics3.model_validate(files.config["vision_config"] | scale)
    processing = Splitting.model_validate(files.processor)
    if c.side % c.scale_factor:
        raise ValueError(f"{c.side} patches in runs of {c.scale_factor}")
    merged = Merge(siglip(b, c, processing), c.scale_factor)
    graph = Tower(b.linear("modality_projection.proj", merged, files.width))
    tiling = Split(
        cell=graph.cell,
        resample=processing.resample,
        placeholder="<image>",
        token="<image>",
        before=_AROUND,
        after=_AROUND,
        side=c.image_size,
        longest=processing.size["longest_edge"] if processing.size else 4 * c.image_size,
        splits=processing.do_image_splitting,
    )
    return Vision(graph, tiling)
