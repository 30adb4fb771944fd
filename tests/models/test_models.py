"""Every family and file layout against transformers."""

import json
import re

import checkpoints
import pytest
import torch
import transformers
from checkpoints import GRANITE_1B, GRANITE_4, VARIANTS, edited, random_model, save
from helpers import SAMPLES, greedy, random_prompts
from oracles import BACKENDS, assert_matches, rewrite
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from chairlift import LLM, ModelError, OptionError
from chairlift.bench.quality import compare, native_logits
from chairlift.config import EngineOptions
from chairlift.models.model import load_model

TEXTS = ["Once upon a time", "The capital of France is", "def add(a, b):\n" * 9]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", VARIANTS)
def test_family_matches_transformers(variant, name, backend):
    assert_matches(*variant(name), backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_smollm2_matches_transformers(backend):
    assert_matches(checkpoints.SMOL, checkpoints.smol_oracle(), TEXTS, backend=backend)


@pytest.mark.parametrize("name", checkpoints.NEAR_VARIANTS)
def test_near_variants_match_transformers(tmp_path, name):
    model = random_model(*checkpoints.NEAR_VARIANTS[name])
    assert_matches(save(model, tmp_path), model, random_prompts([70]))


def divergences(folder, tokens, *precisions):
    """The mean KL from float32 at each precision."""
    model, options = load_model(folder), EngineOptions()
    schemes = {weights: native_logits(model, options, weights) for weights in precisions}
    rows = compare(tokens, native_logits(model, options, "float32")[0], schemes)
    return [row["kl"] for row in rows]


@pytest.mark.parametrize(
    ("name", "bounds"),
    [
        ("llama-biased", [0.001, 0.008, 0.18]),
        ("qwen3", [0.001, 0.008, 0.18]),
        ("granitemoe", [0.004, 0.02, 0.13]),
        ("qwen3_5", [0.001, 0.025, 0.35]),
        ("gemma4", [0.006, 0.09, 0.55]),  # its attention is not scaled down
        ("lfm2", [0.001, 0.008, 0.18]),
        ("gpt_oss", [0.01, 0.04, 0.3]),
        ("qwen3_moe", [0.03, 0.07, 0.5]),  # a random router's choices are often close
    ],
)
def test_lower_precisions_stay_close(variant, name, bounds):
    found = divergences(variant(name)[0], *random_prompts([500]), "bf16", "int8", "int4")
    assert all(0 < kl < bound for kl, bound in zip(found, bounds, strict=True))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_real_granite():
    oracle = AutoModelForCausalLM.from_pretrained(GRANITE_1B, dtype=torch.float32).eval()
    assert_matches(GRANITE_1B, oracle, TEXTS)
    del oracle
    # Not a text that it knows by heart: there a few tokens hang on one route, even in bf16.
    text = (SAMPLES / "prose.txt").read_text()
    assert (
        divergences(GRANITE_1B, load_model(GRANITE_1B).tokenizer.encode(text)[:512], "int8")[0]
        < 0.01
    )


@pytest.mark.slow
def test_the_real_granite_4():
    oracle = AutoModelForCausalLM.from_pretrained(GRANITE_4, dtype=torch.float32).eval()
    assert_matches(GRANITE_4, oracle, TEXTS)


@pytest.mark.parametrize(
    ("kind", "architecture", "similar"),
    [
        ("nemotron_h", "NemotronHForCausalLM", "Qwen3-8B"),
        ("gemma3n", "Gemma3nForConditionalGeneration", "Qwen3-1.7B"),
        ("qwen3_next", "Qwen3NextForCausalLM", "Qwen3-1.7B"),
        ("glm4_moe_lite", "Glm4MoeLiteForCausalLM", "Qwen3-1.7B"),
        ("olmo3", "Olmo3ForCausalLM", "Qwen3-8B"),
        ("distilbert", "DistilBertModel", "all-mpnet-base-v2"),
        ("deberta-v2", "DebertaV2Model", "paraphrase-multilingual"),
        ("deberta-v2", "DebertaV2ForSequenceClassification", "ms-marco"),
    ],
)
def test_a_model_without_a_family_is_refused_by_its_config_alone(
    tmp_path, kind, architecture, similar
):
    config = transformers.AutoConfig.for_model(kind, architectures=[architecture])
    config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"architecture '{kind}.* is not supported.*{similar}"):
        load_model(tmp_path)


@pytest.mark.parametrize("types", [["mamba", "attention"], ["linear_attention"] * 2, None])
def test_granite_with_mamba_layers_is_refused(variant, tmp_path, types):
    with pytest.raises(ModelError, match="has Mamba layers"):
        load_model(edited(variant("granite4")[0], tmp_path, layer_types=types))


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_moe", "lfm2_moe", "mixtral", "lfm3"])
def test_tensors_saved_as_transformers_holds_them(variant, tmp_path, name):
    model = variant(name)[1]
    save(model, tmp_path, save_original_format=False)
    assert (
        load_file(tmp_path / "model.safetensors").keys()
        != load_file(variant(name)[0] / "model.safetensors").keys()
    )
    assert_matches(tmp_path, model)


def test_tied_experts_go_to_the_lower_index(variant, tmp_path):
    def level(tensors):
        return {n: t * 0 if n.endswith("mlp.gate.weight") else t for n, t in tensors.items()}

    def spoil_the_others(tensors):
        unused = re.compile(r"experts\.([3-9]|\d\d)\.")
        return {n: t * torch.nan if unused.search(n) else t for n, t in tensors.items()}

    rewrite(edited(variant("qwen3_moe")[0], tmp_path), lambda t: spoil_the_others(level(t)))
    for backend in BACKENDS:
        with LLM(tmp_path, backend=backend, weights="float32") as llm:
            assert llm.generate("Hi", greedy(3))[0].finish_reason == "length"
    with pytest.raises(ModelError, match=r"experts\.3\.gate_proj.* is not a finite number"):
        LLM(tmp_path)


@pytest.mark.parametrize(("limit", "lengths"), [(64, [9, 40]), (1024, [70, 200])])
def test_longrope_takes_its_factors_from_max_model_len(tmp_path, limit, lengths):
    model = random_model(*checkpoints.LONGROPE)
    assert_matches(save(model, tmp_path), model, random_prompts(lengths), max_model_len=limit)


@pytest.mark.slow
def test_qwen3_at_its_real_shape(tmp_path):
    model = random_model("qwen3", checkpoints.QWEN3_06B).bfloat16()
    save(model, tmp_path)
    oracle = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    assert_matches(tmp_path, oracle, random_prompts([40, 7, 19], vocabulary=151936))


@pytest.mark.parametrize(
    ("dtype", "original"), [(torch.bfloat16, "bf16"), (torch.float16, "float32")]
)
def test_sharded_half_precision(tmp_path, dtype, original):
    model = random_model(*VARIANTS["qwen3"]).to(dtype)
    save(model, tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    (tmp_path / "consolidated.safetensors").write_bytes(b"not to be read")
    assert_matches(tmp_path, type(model).from_pretrained(tmp_path, dtype=torch.float32))
    with LLM(tmp_path) as llm:
        assert f"(--weights {original} for the original)" in llm.loaded.summary


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_transformers_4_config(variant, tmp_path, key):
    folder, model = variant("llama3")
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, scaling[key] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    drop = ["rope_parameters", "head_dim"]
    assert_matches(
        edited(folder, tmp_path, drop=drop, rope_theta=theta, rope_scaling=scaling), model
    )


def test_gemma_inside_a_multimodal_checkpoint(variant, tmp_path):
    folder, model = variant("gemma3")
    text = json.loads((folder / "config.json").read_text())
    old = {k: v for k, v in text.items() if k not in ("rope_parameters", "layer_types")}
    config = {"model_type": "gemma3", "text_config": old | {"sliding_window_pattern": 2}}
    edited(folder, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    rewrite(tmp_path, lambda tensors: {f"language_model.{n}": t for n, t in tensors.items()})
    assert_matches(tmp_path, model)


EMBEDDING = "model.embed_tokens.weight"

EXPERT = "model.layers.1.mlp.experts.7.up_proj.weight"


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {"lm_head.weight": t[EMBEDDING].clone()},
        lambda t: {"lm_head.weight" if n == EMBEDDING else n: v for n, v in t.items()},
        lambda t: {n.removeprefix("model."): v for n, v in t.items()},
        lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
    ],
    ids=["duplicate head", "only the head", "no prefix", "stored frequencies"],
)
def test_tied_layouts(variant, tmp_path, change):
    folder, model = variant("qwen3")
    rewrite(edited(folder, tmp_path), change)
    assert_matches(tmp_path, model)


def test_a_head_that_differs_is_not_tied(variant, tmp_path):
    folder, model = variant("llama3")
    assert_matches(edited(folder, tmp_path, tie_word_embeddings=True), model)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "this classifier has 2"),
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        (checkpoints.rope("dynamic", factor=2), "dynamic"),
        (checkpoints.rope("axial"), "axial"),
        (checkpoints.rope("linear", factor=-2), "RoPE's factor must be a positive number, not -2"),
        (checkpoints.rope("yarn", factor=float("inf")), "RoPE's factor must be"),
        (checkpoints.rope("yarn", factor=2, attention_factor="1"), "RoPE's attention_factor"),
        (checkpoints.rope("longrope", short_factor=[1] * 6, long_factor=[0] * 6), "long_factor"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 items, for 2 layers"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"hidden_act": "relu"}, "relu"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"drop": ["vocab_size"]}, "vocab_size"),
        ({"num_key_value_heads": 4}, "KV heads"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor 'model.layers.1.* and 8 more"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"intermediate_size": 128}, "gate_proj.weight has the shape"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(tiny, tmp_path, changes, named):
    with pytest.raises(ModelError, match=named):
        LLM(edited(tiny, tmp_path, **changes))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.pop(EXPERT), f"no tensor {EXPERT}"),
        (lambda t: t.update({EXPERT: t[EXPERT][1:]}), f"{EXPERT} has the shape"),
        (lambda t: t.update({EXPERT: t[EXPERT].char()}), f"{EXPERT} is stored as 'I8'"),
        (lambda t: t.update({f"{EXPERT}_scale": torch.ones(1)}), f"the tensor '{EXPERT}_scale'"),
    ],
)
def test_a_missing_misshapen_or_unknown_part_is_named(variant, tmp_path, change, named):
    rewrite(
        edited(variant("qwen3_moe")[0], tmp_path), lambda tensors: (change(tensors), tensors)[1]
    )
    with pytest.raises(ModelError, match=named) as refusal:
        LLM(tmp_path)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("keep", [None, 0, 0.9])
def test_a_missing_or_truncated_file_is_named(tiny, tmp_path, file, keep):
    path = edited(tiny, tmp_path) / file
    content = path.read_bytes()
    path.unlink()
    if keep is not None:
        path.write_bytes(content[: int(len(content) * keep)])
    with pytest.raises(ModelError, match=file):
        LLM(tmp_path)


def test_memory_is_checked_before_loading(tiny, monkeypatch):
    monkeypatch.setattr("chairlift.machine.available_memory", lambda: 2**20)
    with pytest.raises(ModelError, match="does not fit in memory"):
        LLM(tiny)
    monkeypatch.setattr("chairlift.machine.available_memory", lambda: 2**30)
    with pytest.raises(OptionError, match="lower kv_cache_tokens"):
        LLM(tiny, kv_cache_tokens=2**28)


@pytest.mark.usefixtures("fitted_smol")
def test_a_cached_model_needs_no_network(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None, raising=False)
    assert LLM(checkpoints.SMOL).generate("Hi", greedy(1))[0].token_ids


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5", "gpt_oss"])
def test_int8_names_any_tensor_that_is_not_finite(variant, tmp_path, name):
    clean = load_file((folder := variant(name)[0]) / "model.safetensors")
    edited(folder, tmp_path)
    for spoilt in (key for key in clean if ".layers.0." in key):
        (tensor := clean[spoilt].clone()).view(-1)[-1] = torch.nan
        save_file(clean | {spoilt: tensor}, tmp_path / "model.safetensors")
        with pytest.raises(ModelError, match=f"{spoilt} .*not a finite"):
            LLM(tmp_path, weights="int8", kv_cache_tokens=64)


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "qwen3_5", "gpt_oss"])
def test_logits_that_are_not_finite_fail_only_their_request(variant, tmp_path, name):
    def poison(tensors):
        tensors[EMBEDDING][7] = float("nan")
        return tensors

    rewrite(edited(variant(name)[0], tmp_path), poison)
    with pytest.raises(ModelError, match=f"{EMBEDDING} has a value that is not a finite"):
        LLM(tmp_path, weights="int8")
    for options in ({"weights": "float32"}, {"weights": "bf16"}, {"backend": "reference"}):
        with LLM(tmp_path, prefix_cache=False, **options) as llm:
            (before,) = llm.generate([[1, 2]], greedy(3))
            bad, good = llm.generate([[7] * 40, [1, 2]], greedy(3))
            (after,) = llm.generate([[1, 2]], greedy(3))
        assert "not finite" in bad.error and bad.finish_reason == "error"
        assert before.token_ids == good.token_ids == after.token_ids
    for weights in ("float32", "bf16"):  # nor the block before it, which its chunk also fills
        stem = random_prompts([32], vocabulary=7)[0]
        with LLM(tmp_path, weights=weights, prefill_budget=9) as llm:
            assert llm.generate([stem + [7] * 20], greedy(1))[0].error
            (sharing,) = llm.generate([[*stem, 1]], greedy(1))
        assert sharing.cached_tokens == 32 and not sharing.error
