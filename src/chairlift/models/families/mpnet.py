"""RoBERTa's outline, in which each head adds a learned bias to a score, by the key's distance."""

from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from chairlift.checkpoint.views import selected, transposed
from chairlift.errors import ModelError
from chairlift.graph.builder import Builder
from chairlift.graph.ops import Attention, Op
from chairlift.models.families.bert import Bert, feed_forward, positions, words
from chairlift.models.family import family
from chairlift.models.head import classifies

# The least distance in each bucket. From 8 on they widen by a factor of the square root of 2.
_BUCKET_STARTS = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)


class MPNet(Bert):
    relative_attention_num_buckets: Literal[32] = 32

    @property
    def first_position(self) -> int:
        return 2


def _buckets(positions: int) -> NDArray[np.intp]:
    """For each distance from a query to a key. Keys after the query have the second half."""
    distances = np.arange(1 - positions, positions)
    buckets = np.searchsorted(_BUCKET_STARTS, np.abs(distances), side="right") - 1
    return buckets + len(_BUCKET_STARTS) * (distances > 0)


@family("mpnet", "MPNetModel", MPNet)
def build(b: Builder, c: MPNet) -> Op:
    if classifies(c.architectures):
        raise ModelError("an MPNet that scores pairs is not supported")
    b = replace(b, prefix="", epsilon=c.layer_norm_eps)
    b.pass_over("lm_head")
    if "mpnet.embeddings.word_embeddings.weight" in b:
        b = b["mpnet"]
    b.pass_over("pooler")
    shape = c.relative_attention_num_buckets, c.num_attention_heads
    by_bucket = b.tensor("encoder.relative_attention_bias.weight", *shape)
    biases = transposed(selected(by_bucket, _buckets(c.max_position_embeddings)))

    tables = b["embeddings"]
    x = tables.layer_norm("LayerNorm", words(tables, c) + positions(tables, c))
    for layer in b.layers(c.num_hidden_layers, "encoder.layer"):
        q, k, v = (layer.linear(f"attention.attn.{name}", x, x.width, bias=True) for name in "qkv")
        attended = Attention(
            q, k, v, c.head_size, c.attention_scale, None, None, causal=False, biases=biases
        )
        x += layer.linear("attention.attn.o", attended, x.width, bias=True)
        x = feed_forward(layer, layer.layer_norm("attention.LayerNorm", x), c)
    return x
