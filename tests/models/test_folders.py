"""Checkpoints that hold more than a text decoder, or hold it in another form."""

import json

import pytest
import torch
import transformers
from checkpoints import SIZES, VARIANTS, edited, random_model, randomise, save
from helpers import greedy
from oracles import BACKENDS, assert_matches, rewrite
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from chairlift import LLM, ModelError, RequestError, SamplingParams
from chairlift.checkpoint.folder import FolderSource
from chairlift.checkpoint.safetensors import tensors_in
from chairlift.models.fingerprint import fingerprint
from chairlift.models.model import load_model

TOWER = {"hidden_size": 32, "intermediate_size": 32}
QWEN_VISION = {"vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 72}}
LAYER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
UNIFIED = {
    "head_dim": 32,
    "global_head_dim": 48,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "sliding_window": 40,
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("name", "kind", "towers"),
    [
        ("qwen3_5", "qwen3_5", QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe", QWEN_VISION),
        (
            "gemma3",
            "gemma3",
            {"vision_config": LAYER | {"image_size": 28}, "mm_tokens_per_image": 4},
        ),
        (
            "gemma4",
            "gemma4",
            {"vision_config": LAYER | {"num_key_value_heads": 2}, "audio_config": LAYER},
        ),
        (
            "gemma4-unified",
            "gemma4_unified",
            {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 2}},
        ),
    ],
)
def test_the_text_part_of_a_multimodal_folder(tmp_path, name, kind, towers):
    settings = VARIANTS[name][1] if name in VARIANTS else UNIFIED
    text = json.loads(json.dumps(SIZES | settings | {"pad_token_id": 299}))
    config = transformers.AutoConfig.for_model(kind, text_config=text, **towers)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    save(randomise(model), tmp_path)
    rewrite(tmp_path, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2, 2)})
    assert any("vis" in tensor for tensor in load_file(tmp_path / "model.safetensors"))
    assert_matches(tmp_path, model)
    with LLM(tmp_path) as llm, pytest.raises(RequestError, match="image"):
        next(llm.stream([{"role": "user", "content": [IMAGE]}], greedy(1)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_mxfp4_experts(tmp_path, backend):
    model, packed = random_model(*VARIANTS["gpt_oss"]), {}
    for name, tensor in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensor.shape
            scales = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
            blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
            tensor.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edited(save(model, tmp_path), tmp_path, quantization_config={"quant_method": "mxfp4"})
    rewrite(tmp_path, lambda t: {n: v for n, v in (t | packed).items() if v is not None})
    assert_matches(tmp_path, model, backend=backend)


def test_gemma_4_as_it_was_first_published(variant, tmp_path):
    """With one size for all global heads, and unused tensors in the layers that share KV."""
    folder, model = variant("gemma4")
    edited(folder, tmp_path, drop=["per_layer_config"], global_head_dim=288)
    unused = {"model.layers.3.self_attn.k_proj.weight": torch.ones(2, 2)}
    rewrite(tmp_path, lambda tensors: tensors | unused)
    assert_matches(tmp_path, model)


def test_lfm2_as_it_was_first_published(variant, tmp_path):
    folder, model = variant("lfm2")
    drop = ["layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"]
    assert_matches(edited(folder, tmp_path, drop=drop, block_ff_dim=200, full_attn_idxs=[1]), model)


@pytest.mark.parametrize(
    ("name", "architecture"), [("lfm2", "LFM2ForCausalLM"), ("gemma3", "Gemma3TextModel")]
)
def test_other_names_of_an_architecture(variant, tmp_path, name, architecture):
    folder = edited(variant(name)[0], tmp_path, architectures=[architecture])
    assert len(load_model(folder).graph.ops) == len(load_model(variant(name)[0]).graph.ops)


def test_sampling_defaults_that_are_not_applied_are_named(tiny, tmp_path, caplog):
    neutral = {"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "temperature": 0.5}
    load_model(edited(tiny, tmp_path, "generation_config.json", **neutral))
    assert not caplog.text
    load_model(edited(tmp_path, tmp_path, "generation_config.json", num_beams=2))
    assert "sets num_beams, which" in caplog.text


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_suppressed_tokens_are_never_sampled(tiny, tmp_path, backend):
    edited(tiny, tmp_path, "generation_config.json", suppress_tokens=[*range(2, 999)])
    with LLM(tmp_path, backend=backend) as llm:
        for temperature in (0, 1e-5, 100):
            params = SamplingParams(max_tokens=40, temperature=temperature, seed=0, top_p=0.99)
            assert {*llm.generate("a", params)[0].token_ids} <= {0, 1}
        assert llm.generate("a", greedy(1, logit_bias={7: 100}))[0].token_ids == [7]


def test_a_models_ban_on_a_run_of_tokens_holds(tiny, tmp_path):
    a, b = load_model(tiny).tokenizer.encode("ab")
    edited(tiny, tmp_path, "generation_config.json", bad_words_ids=[[a, a, a]])
    with LLM(tmp_path) as llm:
        (result,) = llm.generate("x", greedy(6, logit_bias={a: 90, b: 50}))
    assert result.text == "aabaab"


def test_a_models_stop_strings_bans_and_biases_hold(tiny, tmp_path, caplog):
    tokenizer = load_model(tiny).tokenizer
    a, b = tokenizer.encode("ab")
    rules = {"stop_strings": ["aaa"], "bad_words_ids": [[b]]}
    edited(tiny, tmp_path, "generation_config.json", sequence_bias=[[[a], 50], [[b], 90]], **rules)
    with LLM(tmp_path) as llm:
        (result,) = llm.generate("x", greedy(9))
    assert (result.token_ids, result.finish_reason) == ([a] * 3, "stop")
    assert fingerprint(load_model(tmp_path)) == fingerprint(load_model(tiny))
    assert "does not apply" not in caplog.text
    with pytest.raises(ModelError, match="bad_words_ids makes no sense"):
        load_model(edited(tmp_path, tmp_path, "generation_config.json", bad_words_ids=[3]))


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_a_clone_without_git_lfs_is_told_so(tiny, tmp_path, name):
    path = edited(tiny, tmp_path) / name
    path.unlink(missing_ok=True)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(ModelError, match=f"{name} is only a Git LFS pointer"):
        load_model(path if name.endswith("gguf") else tmp_path)


def test_an_offset_that_is_no_number(tmp_path):
    header = b'{"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 1e999]}}'
    (path := tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ModelError, match="truncated or damaged"):
        tensors_in(path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_per_layer_embeddings_in_half_precision(tmp_path, dtype):
    model = random_model(*VARIANTS["gemma4"]).to(dtype)
    save(model, tmp_path)
    assert_matches(tmp_path, type(model).from_pretrained(tmp_path, dtype=torch.float32))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no earlier full_attention layer"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma4-experts", {"top_k_experts": None}, "top_k_experts"),
        ("gpt_oss", {"swiglu_limit": 9.0}, "swiglu_limit"),
        ("gpt_oss", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("lfm2", {"layer_types": ["conv"] * 3}, "no attention layer"),
        ("lfm2", {"conv_L_cache": 9}, "conv_L_cache"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 items, for 2 layers"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "no multiple of 2 key heads"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(variant, tmp_path, name, changes, named):
    with pytest.raises(ModelError, match=named):
        LLM(edited(variant(name)[0], tmp_path, **changes))


@pytest.mark.parametrize(
    ("gib", "remedy"),
    [
        (32, r"--weights int8\) it needs 28\.\d+ GiB"),
        (25, "--weights int6"),
        (17, "--weights int4"),
        (8, "Even int4"),
    ],
)
def test_a_model_that_does_not_fit_is_not_downloaded(tmp_path, monkeypatch, gib, remedy):
    config = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048}
    config |= {"intermediate_size": 6144, "num_hidden_layers": 48, "num_attention_heads": 32}
    config |= {"num_experts": 16, "num_experts_per_tok": 1, "moe_intermediate_size": 6144}
    (tmp_path / "config.json").write_text(json.dumps(config))
    asked = []
    monkeypatch.setattr(
        FolderSource, "_download", lambda _, name: asked.append(name) or tmp_path / name
    )
    monkeypatch.setattr("chairlift.machine.available_memory", lambda: gib * 2**30)
    with pytest.raises(ModelError, match=rf"needs 56\.\d+ GiB with bf16 weights.*{remedy}"):
        LLM("owner/thirty-billion", weights="bf16")
    assert asked == ["config.json"]
