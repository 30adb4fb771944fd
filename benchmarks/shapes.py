"""Writes a checkpoint with a published model's shape and random weights, for timing.

    python benchmarks/shapes.py qwen3.5-0.8b FOLDER

All matrices are cut from one run of random values, so the file is only as large as the largest.
The tokenizer is SmolLM2's.
"""

import argparse
import json
import math
import shutil
from pathlib import Path

import numpy as np

from chairlift.checkpoint.folder import FolderSource
from chairlift.checkpoint.inventory import Placeholders
from chairlift.checkpoint.tensor import Tensor
from chairlift.models.family import FAMILIES
from chairlift.models.model import build_graph


def shape(kind: str, vocabulary: int, hidden: int, inner: int, layers: int, heads: tuple, **more):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner}
    sizes |= zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)
    named = {"model_type": kind, "architectures": [FAMILIES[kind].architecture]}
    return named | sizes | {"num_hidden_layers": layers, "dtype": "bfloat16"} | more


SHAPES = {
    "qwen3-0.6b": shape("qwen3", 151936, 1024, 3072, 28, (16, 8, 128), tie_word_embeddings=True),
    "qwen3-30b-a3b": shape(
        *("qwen3_moe", 151936, 2048, 6144, 48, (32, 4, 128)), num_experts=128, norm_topk_prob=True
    ),
    "qwen3.5-0.8b": shape(
        *("qwen3_5_text", 248320, 1024, 3584, 24, (8, 2, 256)),
        linear_num_value_heads=16,
        linear_num_key_heads=16,  # these are defaults, which llama.cpp's converter wants stated
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_theta": 1e7, "mrope_section": [11, 11, 10]},
        max_position_embeddings=262144,
        tie_word_embeddings=True,
    ),
    "lfm2-1.2b": shape(
        "lfm2", 65536, 2048, 12288, 16, (32, 8, 64), full_attn_idxs=[2, 5, 8, 10, 12, 14]
    ),
    "gemma4-e2b": shape(
        *("gemma4_text", 262144, 1536, 6144, 35, (8, 1, 256)),
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
}
_GAINS = 2**14  # values near 1, which come first in the file


class Shapes(Placeholders):
    def __init__(self) -> None:
        super().__init__("BF16")
        self.wanted: dict[str, tuple[int, ...]] = {}

    def take(self, name: str, *shape: int, **kind) -> Tensor:
        self.wanted[name] = shape
        return super().take(name, *shape, **kind)


def write(config: dict, folder: Path) -> None:
    build_graph(config, shapes := Shapes())
    rng, header = np.random.default_rng(0), {}
    values = max(map(math.prod, shapes.wanted.values())) + 2**20
    for name, size in shapes.wanted.items():
        first = 0 if len(size) == 1 else _GAINS + 32 * int(rng.integers(2**15))
        offsets = [2 * first, 2 * (first + math.prod(size))]
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)

    def bf16(mean: float, count: int) -> bytes:
        floats = mean + 0.02 * rng.standard_normal(count, np.float32)
        return (floats.view("<u4") >> 16).astype("<u2").tobytes()

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + bf16(1, _GAINS))
        for first in range(0, values, 2**24):
            file.write(bf16(0, min(2**24, values - first)))
    (folder / "config.json").write_text(json.dumps(config))
    (source := FolderSource("HuggingFaceTB/SmolLM2-135M-Instruct")).fetch_rest()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source.folder / name, folder / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    flags = parser.parse_args()
    write(SHAPES[flags.shape], flags.folder)
