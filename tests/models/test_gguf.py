"""Every family from a GGUF file, against transformers."""

import re

import checkpoints
import ggufs
import numpy as np
import pytest
from checkpoints import VARIANTS
from helpers import greedy, make_guesses_cheap, random_prompts
from oracles import BACKENDS, assert_matches
from servers import HI, H, serving

from chairlift import LLM, ModelError
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.cli import main
from chairlift.cluster.connect import absolute_name
from chairlift.models.fingerprint import fingerprint
from chairlift.models.model import load_model

PROMPTS = random_prompts([5, 70])
ONES = np.ones(72, np.float32), "F32"


@pytest.mark.parametrize("name", VARIANTS)
def test_family_matches_transformers(tmp_path, name):
    path = ggufs.write(model := ggufs.random_model(name), tmp_path / "m.gguf")
    for backend in BACKENDS:
        assert_matches(path, model, PROMPTS, backend=backend)


@pytest.mark.parametrize("name", ["llama-biased", "granitemoe", "qwen3_5_moe", "gemma4-experts"])
@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_fused_projections_in_half_precision(tmp_path, name, dtype):
    path = ggufs.write(model := ggufs.random_model(name), tmp_path / "m.gguf", dtype, fused=True)
    assert_matches(path, model, PROMPTS)


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(reversed(VARIANTS), BLOCK_TYPES, strict=False))
)
def test_quantised_matrices(tmp_path, name, dtype):
    path = ggufs.write(model := ggufs.random_model(name, wide=True), tmp_path / "m.gguf", dtype)
    assert load_model(path).graph.output.table.dtype == dtype
    assert_matches(path, model, PROMPTS[:1], backend="reference")


def test_longrope(tmp_path):
    path = ggufs.write(
        model := checkpoints.random_model(*checkpoints.LONGROPE), tmp_path / "m.gguf"
    )
    assert_matches(path, model, random_prompts([70]), max_model_len=1024)
    assert_matches(path, model, random_prompts([30]))


def yarn(**settings):
    return checkpoints.rope("yarn", factor=16.0, **checkpoints.ORIGINAL, **settings)


@pytest.mark.parametrize(
    ("name", "changes", "keys"),
    [
        ("qwen2", yarn(truncate=False), {}),
        ("qwen2", yarn(attention_factor=1.1), {}),
        ("qwen2", yarn(attn_factor=0.78), {}),
        ("gpt_oss", yarn(truncate=True), {}),
        ("gpt_oss", {}, {"gpt-oss.rope.scaling.yarn_truncate": None}),
        (
            "smollm3",
            {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
            {"smollm3.attention.rope_pattern": None},
        ),
        (
            "llama-biased",
            {},
            {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None}
            | {"llama.rope.scale_linear": 2.0},
        ),
    ],
)
def test_rope_as_old_and_new_converters_write_it(tmp_path, name, changes, keys):
    model = ggufs.random_model(name, **changes)
    path = ggufs.write(model, tmp_path / "m.gguf", metadata=keys)
    assert_matches(path, model, PROMPTS[1:], backend="reference")


def test_a_table_that_was_split_off_is_named(tmp_path):
    table = {"per_layer_token_embd.weight": None}
    path = ggufs.write(ggufs.random_model("gemma4"), tmp_path / "m.gguf", tensors=table)
    with pytest.raises(ModelError, match="no tensor per_layer_token_embd"):
        load_model(path)


def test_layers_that_guess_further_tokens_are_passed_over(tmp_path):
    metadata = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    metadata["qwen35.attention.recurrent_layers"] = [True, False, True, False]
    model, extra = ggufs.random_model("qwen3_5"), {"blk.3.nextn.enorm.weight": ONES}
    assert_matches(ggufs.write(model, tmp_path / "m.gguf", "F32", metadata, extra), model, PROMPTS)


@pytest.fixture(scope="module")
def llama():
    return ggufs.random_model("llama3")


def test_a_split_set_is_the_same_model(llama, tmp_path):
    whole = fingerprint(load_model(ggufs.write(llama, tmp_path / "whole.gguf")))
    first = ggufs.write(llama, tmp_path / "m.gguf", per_split=8)
    second = tmp_path / "m-00002-of-00003.gguf"
    assert fingerprint(load_model(first)) == fingerprint(load_model(second)) == whole

    second.rename(tmp_path / "alone.gguf")
    with pytest.raises(ModelError, match=f"there is no file {second}"):
        load_model(first)
    with pytest.raises(ModelError, match=r"split 1 \(from 0\) of 3"):
        load_model(tmp_path / "alone.gguf")


def test_other_nodes_find_splits_that_are_links(llama, tmp_path, monkeypatch):
    first = ggufs.write(llama, tmp_path / "m.gguf", per_split=8)
    for index, path in enumerate(sorted(tmp_path.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{index}"))
    monkeypatch.chdir(tmp_path)
    assert absolute_name(first.name) == str(first)
    assert load_model(first).graph.vocabulary == checkpoints.VOCABULARY


def test_a_file_is_known_by_its_content_too(llama, tmp_path):
    assert load_model(ggufs.write(llama, tmp_path / "sha256-0123")).eos_ids == {checkpoints.EOS}


def test_a_folder_of_files_names_one(llama, tmp_path):
    ggufs.write(llama, tmp_path / "m-Q8_0.gguf")
    with pytest.raises(ModelError, match=r"give a file in it, such as m-Q8_0\.gguf"):
        load_model(tmp_path)


def test_sampling_defaults_come_from_the_file(llama, tmp_path):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    found = load_model(ggufs.write(llama, tmp_path / "m.gguf", metadata=metadata)).sampling_defaults
    assert (found["temperature"], found["top_k"], found["top_p"]) == (0.6, 20, 1.0)


def test_a_file_can_suppress_tokens(llama, tmp_path, caplog):
    metadata = {"tokenizer.ggml.suppress_tokens": [7], "general.sampling.mirostat": 0}
    model = load_model(ggufs.write(llama, tmp_path / "m.gguf", metadata=metadata))
    assert [*model.sampling_defaults["logit_bias"]] == [7] and not caplog.text


def test_a_file_drafts_for_a_folder(llama, tiny, tmp_path):
    params = greedy(20, ignore_eos=True)
    with LLM(tiny) as alone, LLM(tiny, draft_model=ggufs.write(llama, tmp_path / "m.gguf")) as llm:
        make_guesses_cheap(llm)
        results = [each.generate(PROMPTS[:1], params)[0].token_ids for each in (alone, llm)]
        assert results[0] == results[1]
        assert llm.stats.steps < alone.stats.steps


def test_a_file_is_served_with_its_own_template(llama, tmp_path):
    with serving(str(ggufs.write(llama, tmp_path / "m.gguf"))) as server:
        reply = server.post(H, model="m", messages=HI, max_tokens=2)
    assert reply["usage"]["prompt_tokens"] == len("<user>Hi\n<assistant>")


def test_a_batch_job_is_tied_to_its_file(tmp_path, capsys):
    (tmp_path / "in.csv").write_text("text\nhello\n")
    model = ggufs.random_model("llama3")

    def run(path, output="out.csv"):
        flags = ["-o", tmp_path / output, "--prompt", "{text}", "--max-tokens", 2, "--model", path]
        return main(["batch", str(tmp_path / "in.csv"), *map(str, flags), "--weights", "float32"])

    assert run(path := ggufs.write(model, tmp_path / "a.gguf")) == 0
    assert run(path, output="a.gguf") != 0
    assert "is the input" in capsys.readouterr().err
    assert run(ggufs.write(model, tmp_path / "b.gguf", "BF16")) != 0
    assert "model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("metadata", "tensors", "named"),
    [
        (
            {"general.architecture": "mamba"},
            {},
            "'mamba' is not supported. A similar model that works is Qwen/",
        ),
        ({"general.architecture": "nomic-bert"}, {}, "such as nomic-ai/nomic-embed-text"),
        ({"general.architecture": "gptoss"}, {}, "in Ollama's own layout"),
        ({"general.architecture": "gemma3"}, {}, "in Ollama's own layout"),
        ({}, {"v.post_ln.weight": ONES}, "in Ollama's own layout"),
        ({"general.type": "adapter"}, {}, "general.type must be model"),
        ({"prism.hadamard.version": 1}, {}, "stored rotated (prism.hadamard)"),
        ({"llama.expert_count": 8}, {}, "'llama.expert_count' is 8"),
        ({"llama.attention.causal": False}, {}, "'llama.attention.causal' is False"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "llama.rope.scaling.type must be"),
        ({"llama.context_length": None}, {}, "has no llama.context_length"),
        ({"llama.block_count": "2"}, {}, "llama.block_count must be a whole number"),
        ({"llama.attention.head_count_kv": [2]}, {}, "has 1 items, not 2"),
        ({"llama.feed_forward_length": 208}, {}, "but the metadata means (208, 72)"),
        ({"tokenizer.ggml.pre": "bloom"}, {}, "tokenizer.ggml.pre must be one of a.x-4.0"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer.ggml.model must be gpt2"),
        ({"tokenizer.ggml.merges": ["a b"]}, {}, "the merge 'a b' makes no token"),
        ({"tokenizer.ggml.eos_token_id": 300}, {}, "eos_token_id must be under 300"),
        ({"general.sampling.top_p": 2.0}, {}, "in the metadata, top_p"),
        ({}, {"blk.0.attn_sub_norm.weight": ONES}, "'blk.0.attn_sub_norm.weight' has no place"),
        ({}, {"blk.2.attn_norm.weight": ONES}, "has no place"),
        ({}, {"blk.1.ffn_up.weight": None}, "has no tensor model.layers.1.mlp.up_proj.weight"),
        ({}, {"rope_freqs.weight": ONES}, "has 72 values, for 6 pairs"),
        (
            {},
            {"output.weight": (np.zeros((1, 66), np.uint8), "IQ2_XXS")},
            "as IQ2_XXS, which is not supported: use a file with a tag such as BF16",
        ),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(llama, tmp_path, metadata, tensors, named):
    path = ggufs.write(llama, tmp_path / "m.gguf", metadata=metadata, tensors=tensors)
    with pytest.raises(ModelError, match=f"^{path}.*{re.escape(named)}"):
        load_model(path)
