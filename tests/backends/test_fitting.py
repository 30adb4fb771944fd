"""Integer weights are fitted to the model: the same way everywhere, and to good effect."""

import logging
import math
import os
import pty
import subprocess
from contextlib import suppress

import chairlift._native as native
import checkpoints
import numpy as np
import pytest
import torch
from checkpoints import SMOL
from helpers import ROOT, chairlift, command, random_prompts

from chairlift import LLM
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.native.fitting import fit
from chairlift.backends.native.fusion import fuse
from chairlift.backends.native.packing import all_stacks, widths_in
from chairlift.backends.native.sample import sample_for
from chairlift.bench import quality
from chairlift.config import EngineOptions
from chairlift.engine import fitted
from chairlift.models.model import load_model


def packed(model, report=lambda done: None, **options):
    footprint = NativeBackend.footprint(model.graph, EngineOptions(**options))
    weights = fit(model.graph, footprint, sample_for(model, footprint.weights), report)
    assert len(weights) <= footprint.weight_bytes
    return np.frombuffer(weights, np.uint8)


def precisions(model, weights):
    """Of each matrix, by its first tensor's name."""
    stacks = all_stacks(fuse(model.graph).all, weights)
    final = widths_in(native.Arena(packed(model, weights=weights)), stacks, {})
    return {stack.groups[0][0].name: final[stack].precision for stack in stacks}


def divergences(model, tokens, *weights):
    schemes = {each: quality.native_logits(model, EngineOptions(), each) for each in weights}
    truth = quality.native_logits(model, EngineOptions(), "float32")[0]
    return [row["kl"] for row in quality.compare(tokens, truth, schemes)]


def edited(name, folder, edit, **settings):
    family, usual = checkpoints.VARIANTS[name]
    model = checkpoints.random_model(family, usual | settings)
    with torch.no_grad():
        edit(model.model.layers)
    return load_model(checkpoints.save(model, folder))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, "int7") for name in ("llama3", "qwen3", "mistral", "granitemoe")),
        *((name, "int8") for name in ("qwen3_5", "lfm2", "gemma3", "gemma4", "gpt_oss")),
    ],
)
def test_the_default_is_int7_only_for_the_kinds_that_were_measured(variant, name, expected):
    graph = load_model(variant(name)[0]).graph
    for isa in native.supported_isas():
        assert NativeBackend.footprint(graph, EngineOptions(isa=isa)).weights == expected


@pytest.mark.parametrize("name", ["bert-mean", "bert-pairs", "qwen3-last"])
def test_embedders_and_rerankers_get_int8(encoder, name):
    with LLM(encoder(name)[0]) as llm:
        assert llm.stats.weights == "int8"


def test_the_first_line_names_the_flag_for_the_original(tiny):
    flags = ["generate", "Hi", "--model", tiny, "--max-tokens", 1]
    assert "int7 weights (--weights float32 for the original), " in chairlift(*flags).stderr
    assert "int7 weights, " in chairlift(*flags, "--weights", "int7").stderr


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "qwen3_5"])
def test_no_option_or_processor_changes_a_byte(variant, name):
    """Only int8 is stored in a form of each instruction set's own, so this is the rest."""
    model = load_model(variant(name)[0])
    first = packed(model, weights="int4", threads=1)
    assert (packed(model, weights="int4", threads=3, kv_cache_dtype="int8") == first).all()
    for isa in set(native.supported_isas()) & {"avx512", "avx-vnni", "avx2"}:
        assert (packed(model, weights="int4", isa=isa) == first).all()


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe"])
def test_balancing_undoes_outliers(tmp_path, monkeypatch, name):
    """Some channels are made 30 times larger and their weights as much smaller, as real ones are."""

    def skew(layers):
        for layer in layers:
            layer.input_layernorm.weight[::16] *= 30
            for projection in "qkv":
                getattr(layer.self_attn, f"{projection}_proj").weight[:, ::16] /= 30

    (tokens,) = random_prompts([300])
    (even,) = divergences(edited(name, tmp_path / "even", lambda _: None), tokens, "int7")
    model = edited(name, tmp_path / "skewed", skew)
    (balanced,) = divergences(model, tokens, "int7")
    monkeypatch.setattr(quality, "fitted_weights", lambda *_: None)
    (rounded,) = divergences(model, tokens, "int7")
    assert balanced < 2 * even and rounded > 5 * balanced


def test_spare_bits_go_to_the_branch_that_matters(tmp_path):
    def quieten(layers):
        for index, layer in enumerate(layers):
            layer.self_attn.o_proj.weight /= 100
            layer.mlp.down_proj.weight /= 1 if index == 5 else 100

    found = precisions(edited("llama3", tmp_path, quieten, num_hidden_layers=8), "int4")
    widened = {name for name, bits in found.items() if "layers.5.mlp" in name and bits != "int4"}
    assert len(widened) == 2 and found["model.layers.4.mlp.gate_proj.weight"] == "int4"


def test_only_a_mixtures_experts_are_int7(variant):
    found = precisions(load_model(variant("qwen3_moe")[0]), "int7")
    assert all(bits == ("int7" if "experts" in name else "int8") for name, bits in found.items())


@pytest.mark.parametrize("weights", ["int7", "int4"])
def test_matrices_of_zeros_and_dead_inputs_do_no_harm(tmp_path, weights):
    def kill(layers):
        layers[0].mlp.up_proj.weight.zero_()
        layers[0].self_attn.o_proj.weight.zero_()
        layers[1].input_layernorm.weight[:40] = 0
        layers[1].mlp.down_proj.weight[:, :100] = 0

    (tokens,) = random_prompts([200])
    (usual,) = divergences(edited("llama3", tmp_path / "a", lambda _: None), tokens, weights)
    (found,) = divergences(edited("llama3", tmp_path / "b", kill), tokens, weights)
    assert 0 < found < 2 * usual


def test_the_bound_on_a_fits_memory_counts_every_token():
    model = load_model(SMOL)
    assert 4000 < sum(map(len, sample_for(model, "int4"))) <= 5000
    assert 400 < sum(map(len, sample_for(model, "int7"))) <= 768


def test_progress_runs_from_nothing_to_all(tiny, monkeypatch, caplog):
    model, shares = load_model(tiny), []
    packed(model, shares.append, weights="int5")
    assert shares == sorted(shares) and shares[0] < 0.1 and math.isclose(shares[-1], 1)
    monkeypatch.setattr(fitted, "_QUIET_SECONDS", 0)
    with caplog.at_level(logging.INFO, "chairlift"), LLM(tiny):
        assert caplog.text.count("fitting int7 weights") == 1


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_second_start_does_not(tmp_path):
    def shown():
        ours, theirs = pty.openpty()
        flags = ["Hi", "--model", SMOL, "--weights", "int6", "--max-tokens", 1]
        line = command("generate", *flags, "--cache-dir", tmp_path)
        with subprocess.Popen(
            line, stdin=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"}
        ):
            os.close(theirs)
            text = b""
            with suppress(OSError):  # which is how a terminal ends
                while more := os.read(ours, 4096):
                    text += more
        os.close(ours)
        return text.decode()

    assert (
        "fitting int6 weights" in (first := shown())
        and "\N{BOX DRAWINGS HEAVY HORIZONTAL}" in first
    )
    assert "fitting" not in shown()


@pytest.mark.slow
def test_real_weights_keep_their_quality():
    model = load_model(SMOL)
    tokens = model.tokenizer.encode((ROOT / "docs" / "scheduling.md").read_text())
    found = divergences(model, tokens[-1024:], "int8", "int7", "int5", "int4")
    assert all(kl < bound for kl, bound in zip(found, [0.002, 0.007, 0.04, 0.1], strict=True))
