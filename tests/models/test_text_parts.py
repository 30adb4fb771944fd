"""Models that also see, as transformers saves them whole, and checkpoints in 8-bit floats."""

import json

import ggufs
import pytest
import torch
import transformers
from checkpoints import ROUTED, SIZES, VARIANTS, edited, randomise, rope, save
from helpers import random_prompts
from oracles import assert_matches, rewrite
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from chairlift import LLM, ModelError
from chairlift.models.model import load_model

PROMPTS = random_prompts([70])
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
QWEN = {"head_dim": 32, **rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True)}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 72}
WHOLES = {
    "mistral-small": ("mistral3", ("mistral", {"head_dim": 32, "sliding_window": None})),
    "ministral3": ("mistral3", VARIANTS["ministral3"]),
    "lfm2_vl": ("lfm2_vl", VARIANTS["lfm2"]),
    "lfm3_vl": ("lfm3_vl", VARIANTS["lfm3"]),
    "qwen3_vl": ("qwen3_vl", ("qwen3_vl_text", QWEN)),
    "qwen3_vl_moe": ("qwen3_vl_moe", ("qwen3_vl_moe_text", QWEN | ROUTED)),
}


def whole_model(name, **options):
    kind, (family, settings) = WHOLES[name]
    tower = QWEN_TOWER if "qwen" in kind else TOWER | {"num_hidden_layers": 1}
    if kind == "lfm3_vl":
        tower |= {"layer_types": ["full_attention"], "num_key_value_heads": 2}
    text = json.loads(json.dumps(SIZES | settings | {"model_type": family}))
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=dict(tower), **options
    )
    torch.manual_seed(0)
    return randomise(transformers.AutoModelForImageTextToText.from_config(config))


@pytest.mark.parametrize("name", WHOLES)
def test_the_text_part_matches_transformers(tmp_path, name):
    model = whole_model(name)
    assert_matches(save(model, tmp_path), model, PROMPTS)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("name", ["ministral3", "qwen3_vl_moe"])
def test_both_layouts_with_a_head_of_its_own(tmp_path, name, original):
    model = whole_model(name, tie_word_embeddings=False)
    save(model, tmp_path, save_original_format=original)
    assert_matches(edited(tmp_path, tmp_path, drop=["tie_word_embeddings"]), model, PROMPTS)


def test_experts_that_were_published_transposed(tmp_path):
    save(model := whole_model("qwen3_vl_moe"), tmp_path, save_original_format=False)
    rewrite(
        tmp_path,
        lambda all: {n: t.mT.contiguous() if ".experts." in n else t for n, t in all.items()},
    )
    assert_matches(tmp_path, model, PROMPTS)


@pytest.mark.parametrize(
    ("name", "architecture"), [("qwen3", "qwen3vl"), ("qwen3_moe", "qwen3vlmoe")]
)
def test_qwen3_vl_from_a_file(tmp_path, monkeypatch, name, architecture):
    monkeypatch.setitem(ggufs.ARCHITECTURES, name, architecture)
    keys = {"n_deepstack_layers": 3, "rope.dimension_sections": [6, 5, 5, 0]}
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    path = ggufs.write(model := ggufs.random_model(name), tmp_path / "m.gguf", metadata=keys)
    assert_matches(path, model, PROMPTS)


def as_fp8(folder, grid, dtype):
    """Returns the matrices as transformers widens them."""
    tensors, widened = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = ((torch.rand(grid) + 1) * tensors[name].abs().max() / 448).bfloat16()
        codes = (tensors[name] / scales.float().max()).to(torch.float8_e4m3fn)
        tensors |= {name: codes, f"{name}_scale_inv": scales}
        tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
        widened[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, getattr(torch, dtype))
    rewrite(folder, lambda _: tensors)
    edited(folder, folder, dtype=dtype, quantization_config={"quant_method": "fp8"})
    return widened


@pytest.mark.parametrize(("grid", "dtype"), [((), "bfloat16"), ((2, 4), "float32")])
def test_8_bit_floats(variant, tmp_path, grid, dtype):
    folder, original = variant("ministral3")
    model = type(original).from_pretrained(folder)
    model.load_state_dict(as_fp8(edited(folder, tmp_path), grid, dtype), strict=False)
    assert_matches(tmp_path, model, PROMPTS)
    with LLM(tmp_path) as llm:
        original = {"bfloat16": "bf16"}.get(dtype, dtype)
        assert f"int7 weights (--weights {original} for the original)" in llm.loaded.summary


def test_scales_that_do_not_fit_are_named(variant, tmp_path):
    as_fp8(edited(variant("ministral3")[0], tmp_path), (), "float32")
    name = "model.layers.0.mlp.up_proj.weight"
    rewrite(tmp_path, lambda tensors: tensors | {f"{name}_scale_inv": torch.ones(7, 7)})
    with pytest.raises(ModelError, match=f"{name} cannot have F32 scales"):
        load_model(tmp_path)
