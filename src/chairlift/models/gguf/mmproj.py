"""A vision tower from an mmproj file, in the form that its family reads from a folder."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.checkpoint.gguf import GgufHeader, open_file, read_header
from chairlift.checkpoint.tensor import Tensor
from chairlift.checkpoint.views import View, computed, reshaped
from chairlift.errors import ModelError, brief
from chairlift.models.gguf.config import architecture_of
from chairlift.models.gguf.metadata import Keys
from chairlift.models.seeing import Found, build_vision
from chairlift.models.towers.vision import Settings, Vision

Tensors = dict[str, Tensor]
Described = tuple[dict[str, Any], dict[str, Any]]  # a config, and the image processor's

# A name in the file, and the family's. Either may have a layer's number as {}.
_SIGLIP = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
    **{f"v.blk.{{}}.attn_{x}": f"encoder.layers.{{}}.self_attn.{x}_proj" for x in (*"qkv", "out")},
    **{f"v.blk.{{}}.ln{n}": f"encoder.layers.{{}}.layer_norm{n}" for n in (1, 2)},
    "v.blk.{}.ffn_up": "encoder.layers.{}.mlp.fc1",
    "v.blk.{}.ffn_down": "encoder.layers.{}.mlp.fc2",
    "mm.model.fc": "modality_projection.proj",
    "mm.soft_emb_norm": "mm_soft_emb_norm",
    "mm.input_projection.weight": "mm_input_projection_weight",
}
_QWEN = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
    "v.blk.{}.attn_qkv": "blocks.{}.attn.qkv",
    "v.blk.{}.attn_out": "blocks.{}.attn.proj",
    **{f"v.blk.{{}}.ln{n}": f"blocks.{{}}.norm{n}" for n in (1, 2)},
    "v.blk.{}.ffn_up": "blocks.{}.mlp.linear_fc1",
    "v.blk.{}.ffn_down": "blocks.{}.mlp.linear_fc2",
}
_GEMMA4_PRODUCTS = {f"attn_{x}": f"self_attn.{x[0]}_proj" for x in (*"qkv", "out")}
_GEMMA4_PRODUCTS |= {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_GEMMA4_LAYER = {
    **_GEMMA4_PRODUCTS,
    **{f"{theirs}.weight": f"{ours}.linear.weight" for theirs, ours in _GEMMA4_PRODUCTS.items()},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_GEMMA4 = {
    **{f"v.blk.{{}}.{theirs}": f"encoder.layers.{{}}.{x}" for theirs, x in _GEMMA4_LAYER.items()},
    "v.patch_embd": "patch_embedder.input_proj",
    "v.position_embd.weight": "patch_embedder.position_embedding_table",
    "v.std_bias": "std_bias",
    "v.std_scale": "std_scale",
    "mm.input_projection": "embedding_projection",
}
_LAYER = re.compile(r"(?<=^v\.blk\.)\d+")
_AUDIO = ("a.", "mm.a.")


def vision_beside(model: GgufHeader, projector: Path) -> Found:
    architecture = architecture_of(model.metadata)
    text = {
        "hidden_size": Keys(model.metadata, architecture).get("embedding_length", int),
        "pad_token_id": Keys(model.metadata, "tokenizer.ggml").get("padding_token_id", int, 0),
    }
    try:
        return _vision_of(read_header([projector], open_file), architecture, text), ""
    except ModelError as error:
        return None, f"{projector.name}: {str(error).replace('config.json', 'the metadata')}"


def _vision_of(header: GgufHeader, architecture: str, text: Settings) -> Vision:
    clip, keys = Keys(header.metadata, "clip"), Keys(header.metadata, "clip.vision")
    kind = keys.get("projector_type", str, clip.get("projector_type", str, ""))
    if kind not in _PROJECTORS:
        raise ModelError(f"chairlift does not run the vision tower of {brief(kind)}")
    architectures, describe = _PROJECTORS[kind]
    if architecture not in architectures or keys.get("projection_dim", int) != text["hidden_size"]:
        raise ModelError("it was made for another model")
    tensors = {name: t for name, t in header.tensors.items() if not name.startswith(_AUDIO)}
    try:
        path = tensors["v.patch_embd.weight"].path
        config, processor = describe(keys, tensors)
    except KeyError as error:
        raise ModelError(f"it has no tensor {error.args[0]}") from None
    except (ValueError, IndexError, ArithmeticError) as error:
        raise ModelError(f"it has a size that makes no sense: {error}") from None
    return build_vision(config | {"text_config": text}, processor, tensors, path)


def _siglip(keys: Keys, tensors: Tensors) -> Described:
    tower = _sizes(keys) | {"image_size": keys.get("image_size", int)}
    tower["layer_norm_eps"] = keys.get("attention.layer_norm_epsilon", float)
    up, width = tensors["v.blk.0.ffn_up.weight"], tower["hidden_size"]
    names = _SIGLIP
    if up.shape[1] != width:  # early converters had the two the wrong way round
        tower["intermediate_size"] = up.shape[1]
        first, second = "v.blk.{}.ffn_up", "v.blk.{}.ffn_down"
        names = names | {first: names[second], second: names[first]}
    _rename(tensors, names)
    return {"vision_config": tower}, _colours(keys)


def _idefics3(keys: Keys, tensors: Tensors) -> Described:
    config, processor = _siglip(keys, tensors)
    if "preproc_image_size" in keys:
        processor["size"] = {"longest_edge": keys.get("preproc_image_size", int)}
    scale = keys.get("projector.scale_factor", int)
    return config | {"model_type": "idefics3", "scale_factor": scale}, processor


def _gemma3(keys: Keys, tensors: Tensors) -> Described:
    config, processor = _siglip(keys, tensors)
    gain = "mm_soft_emb_norm.weight"
    tensors[gain] = computed(tensors[gain], lambda gains: gains - 1)
    cell = keys.get("patch_size", int) * keys.get("projector.scale_factor", int, 4)
    tokens = (keys.get("image_size", int) // cell) ** 2
    return config | {"model_type": "gemma3", "mm_tokens_per_image": tokens}, processor


def _qwen(keys: Keys, tensors: Tensors) -> Described:
    sizes = _sizes(keys)
    taps = [i for i in range(sizes["num_hidden_layers"]) if f"v.deepstack.{i}.norm.bias" in tensors]
    tower = sizes | {
        "depth": sizes["num_hidden_layers"],
        "num_heads": sizes["num_attention_heads"],
        "spatial_merge_size": keys.get("spatial_merge_size", int, 2),
        "num_position_embeddings": len(tensors["v.position_embd.weight"]),
        "deepstack_visual_indexes": taps,
    }
    first, second = tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")
    tensors["v.patch_embd.weight"] = _made(
        first,
        (*first.shape[:2], 2, *first.shape[2:]),
        lambda at, n: np.stack([frame.part(at, n).read() for frame in (first, second)], 2),
    )
    parts = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
    deepstack = {
        f"v.deepstack.{layer}.{theirs}": f"deepstack_merger_list.{index}.{ours}"
        for index, layer in enumerate(taps)
        for theirs, ours in parts.items()
    }
    _rename(tensors, _QWEN | deepstack)
    return {"model_type": "qwen3_vl", "vision_config": tower}, _colours(keys)


def _gemma4(keys: Keys, tensors: Tensors) -> Described:
    head = len(tensors["v.blk.0.attn_q_norm.weight"])
    tower = _sizes(keys) | {
        "head_dim": head,
        "num_key_value_heads": len(tensors["v.blk.0.attn_k.weight"]) // head,
        "pooling_kernel_size": keys.get("projector.scale_factor", int, 3),
        "position_embedding_size": tensors["v.position_embd.weight"].shape[1],
        "use_clipped_linears": True,  # wherever the file has limits
        "standardize": "v.std_bias" in tensors,
    }
    tensors["v.patch_embd.weight"] = _channels_last(tensors["v.patch_embd.weight"])
    for name in [name for name in tensors if name.endswith(("_min", "_max"))]:
        tensors[name] = reshaped(tensors[name])
    _rename(tensors, _GEMMA4)
    return {"model_type": "gemma4", "vision_config": tower}, {}


_PROJECTORS: dict[str, tuple[tuple[str, ...], Callable[[Keys, Tensors], Described]]] = {
    "idefics3": (("llama",), _idefics3),
    "gemma3": (("gemma3",), _gemma3),
    "qwen3vl_merger": (("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), _qwen),
    "gemma4v": (("gemma4",), _gemma4),
}


def _sizes(keys: Keys) -> dict[str, Any]:
    return {
        "hidden_size": keys.get("embedding_length", int),
        "intermediate_size": keys.get("feed_forward_length", int),
        "num_hidden_layers": min(keys.get("block_count", int), 2**16),
        "num_attention_heads": keys.get("attention.head_count", int),
        "patch_size": keys.get("patch_size", int),
    }


def _colours(keys: Keys) -> dict[str, Any]:
    return {key: keys.array(key, float, 3) for key in ("image_mean", "image_std")}


def _rename(tensors: Tensors, names: dict[str, str]) -> None:
    for stored in [*tensors]:
        layer = _LAYER.search(stored)
        module, _, part = (general := _LAYER.sub("{}", stored)).rpartition(".")
        if general not in names and module not in names:
            raise ModelError(f"the tensor {brief(stored)} has no place in the tower")
        name = names.get(general) or f"{names[module]}.{part}"
        tensors[name.replace("{}", layer[0]) if layer else name] = tensors.pop(stored)


def _channels_last(kernel: Tensor) -> Tensor:
    """llama.cpp has a patch's channels apart, and Gemma 4 has each pixel's together."""

    def rows(first: int, count: int) -> NDArray[Any]:
        planes = kernel.part(first, count).read().reshape(count, 3, -1)
        return planes.swapaxes(1, 2).reshape(count, -1)

    return _made(kernel, (len(kernel), math.prod(kernel.shape[1:])), rows)


def _made(source: Tensor, shape: tuple[int, ...], rows: Callable[[int, int], Any]) -> Tensor:
    return View(source.path, "F32", shape, 0, rows)
