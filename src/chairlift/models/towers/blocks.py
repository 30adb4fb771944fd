"""The parts that towers share."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from chairlift.checkpoint.views import reshaped
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Activate, Attention, Linear, Op, Patches, Positions
from chairlift.graph.rope import RopeSpec
from chairlift.models.config import Config, Count, Factor, Size
from chairlift.models.towers.vision import Pixels, Processing

# A blank patch is all one value, which would set the scale of integers and drown faint marks.
PIXEL_PRECISION: Literal["float32"] = "float32"


class Siglip(BaseModel):
    model_config = Config.model_config

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    image_size: Pixels = 224
    patch_size: Pixels = 16
    layer_norm_eps: Factor = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size


def siglip(b: Builder, c: Siglip, processing: Processing) -> Op:
    b, size, width = replace(b, epsilon=c.layer_norm_eps), c.patch_size, c.hidden_size
    patches = patches_for(size, processing)
    kernel = b.tensor("embeddings.patch_embedding.weight", width, 3, size, size)
    bias = b.tensor("embeddings.patch_embedding.bias", width)
    table = b.tensor("embeddings.position_embedding.weight", c.side**2, width)
    x = Positions((table,)) + Linear(patches, reshaped(kernel, width, -1), bias, PIXEL_PRECISION)
    for layer in b.layers(c.num_hidden_layers, "encoder.layers"):
        h = layer.layer_norm("layer_norm1", x)
        q, k, v = (layer.linear(f"self_attn.{name}_proj", h, width, bias=True) for name in "qkv")
        attended = attend(q, k, v, width // c.num_attention_heads)
        x += layer.linear("self_attn.out_proj", attended, width, bias=True)
        h = layer.linear("mlp.fc1", layer.layer_norm("layer_norm2", x), c.intermediate_size, True)
        x += layer.linear("mlp.fc2", Activate(h, "gelu"), width, bias=True)
    return b.layer_norm("post_layernorm", x)


def patches_for(size: int, processing: Processing) -> Patches:
    return Patches(size, tuple(processing.image_mean), tuple(processing.image_std))


def attend(
    q: Op, k: Op, v: Op, head_dim: int, rope: RopeSpec | None = None, scale: float | None = None
) -> Op:
    if not 0 < head_dim <= 512 or q.width % k.width or k.width % head_dim:
        raise ValueError(f"heads of {head_dim} in widths of {q.width} and {k.width}")
    return Attention(q, k, v, head_dim, scale or head_dim**-0.5, rope, None, two_way=True)


def axial_rope(head_dim: int, theta: float, axes: tuple[int, int]) -> RopeSpec:
    """Half of a head's pairs turn by one coordinate, and half by another."""
    if head_dim % 4:
        raise ValueError(f"RoPE in two dimensions over {head_dim}")
    first, second = ((axis,) * (head_dim // 4) for axis in axes)
    return RopeSpec(head_dim, {"rope_type": "axial", "rope_theta": theta}, 1, first + second)
