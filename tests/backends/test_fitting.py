"""Integer weights are fitted to the model: the same way everywhere, and to good effect."""

import logging
import math
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from unittest.mock import Mock

import chairlift._native as native
import checkpoints
import numpy as np
import pytest
import tokenizers
import torch
from checkpoints import SMOL
from helpers import SAMPLES, chairlift, command, greedy, random_prompts

from chairlift import LLM, ModelError
from chairlift.backends.fusion import fuse
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.native.fitting import fit
from chairlift.backends.native.packing import all_stacks, with_final_precisions
from chairlift.backends.native.sample import sample_for
from chairlift.bench import quality
from chairlift.config import EngineOptions
from chairlift.loading import fitted, loader
from chairlift.models.model import load_model


def packed(model, report=lambda done: None, **options):
    footprint = NativeBackend.footprint(model.graph, EngineOptions(**options))
    weights = fit(model.graph, footprint, sample_for(model, footprint.weights), report)
    assert len(weights) <= footprint.weight_bytes
    return np.frombuffer(weights, np.uint8)


def precisions(model, weights):
    """Of each matrix, by its first tensor's name."""
    stacks = all_stacks(fuse(model.graph).all, weights)
    final = with_final_precisions(native.Arena(packed(model, weights=weights)), stacks, {})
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
    assert set(found.values()) == {"int7", "int8"}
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


PEAK = """
import re, sys
from pathlib import Path
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.native.fitting import fit
from chairlift.backends.native.sample import sample_for
from chairlift.config import EngineOptions
from chairlift.models.model import load_model

def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

model = load_model(sys.argv[1])
footprint = NativeBackend.footprint(model.graph, EngineOptions(weights="int4"))
sample, before = sample_for(model, "int4"), status("VmRSS")
fit(model.graph, footprint, sample, lambda done: None)
print((status("VmHWM") - before - footprint.weight_bytes) / footprint.fitting_bytes)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        (
            "qwen3_5",
            {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128},
        ),
        ("qwen3_moe", {"moe_intermediate_size": 512}),
    ],
)
def test_a_fit_stays_within_the_memory_that_it_is_given(tmp_path, name, sizes):
    edited(name, tmp_path, lambda _: None, hidden_size=1024, **sizes)
    assert 0.3 < float(subprocess.check_output([sys.executable, "-c", PEAK, tmp_path])) < 1


def test_only_the_first_start_needs_room_to_fit_and_a_failed_one_keeps_its_fit(
    tiny, tmp_path, monkeypatch
):
    options = {"weights": "int4", "cache_dir": tmp_path, "max_gap_ms": 100}
    with monkeypatch.context() as patch:
        patch.setattr(loader, "warm_up", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            LLM(tiny, **options)
    monkeypatch.setattr("chairlift.machine.available_memory", lambda: 110 * 2**20)
    LLM(tiny, **options).close()
    with pytest.raises(ModelError, match=r"with int4 weights at its first start.*--weights bf16"):
        LLM(tiny, **options | {"cache_dir": "off"})


def test_a_tokenizer_that_cannot_spell_the_sample(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    words.save(str(tmp_path / "tokenizer.json"))
    with LLM(tmp_path) as llm:
        assert llm.generate([[0, 1]], greedy(2, ignore_eos=True))[0].finish_reason == "length"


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
    assert "fitting" not in (second := shown()) and "int6 weights" in second


@pytest.mark.slow
def test_real_weights_keep_their_quality():
    model = load_model(SMOL)
    tokens = model.tokenizer.encode((SAMPLES / "prose.txt").read_text())
    found = divergences(model, tokens[-1024:], "int8", "int7", "int5", "int4")
    assert all(kl < bound for kl, bound in zip(found, [0.002, 0.007, 0.04, 0.1], strict=True))
