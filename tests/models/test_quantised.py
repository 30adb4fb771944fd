"""Quantised GGUF files on the native kernels."""

import random

import chairlift._native as native
import ggufs
import pytest
import torch
from checkpoints import oracle_logprobs
from helpers import answer, case, greedy, make_guesses_cheap, random_prompts
from loads import ALONE, random_options, random_requests

from chairlift import LLM, OptionError

CASES = [
    ("llama3", "Q8_0"),
    ("phi3", "Q5_1"),
    ("granitemoe", "Q4_K"),
    ("qwen3_5_moe", "Q6_K"),
    ("gemma4", "IQ4_XS"),
    ("lfm2", "Q3_K"),
    ("gpt_oss", "MXFP4"),
]


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_quantised_file_runs_with_its_own_values(tmp_path, name, kind):
    ggufs.write(oracle := ggufs.random_model(name, wide=True), path := tmp_path / "m.gguf", kind)
    (tokens,) = random_prompts([90])
    expected = oracle_logprobs(oracle, tokens)[range(89), tokens[1:]]
    for weights, tolerance in [("float32", 0.001), ("auto", 0.12)]:
        with LLM(path, weights=weights, threads=2) as llm:
            (result,) = llm.generate([tokens], greedy(0, prompt_logprobs=0))
            assert llm.stats.weights == (kind if weights == "auto" else weights)
        assert (torch.tensor(result.prompt_logprobs[1:]) - expected).abs().median() < tolerance
    with pytest.raises(OptionError, match=f"is mostly {kind} already"):
        LLM(path, weights="int8")


@pytest.mark.parametrize(
    ("name", "kind"),
    [case(name, kind, quick=name in ("llama3", "phi3", "qwen3_5_moe")) for name, kind in CASES],
)
def test_a_quantised_file_gives_the_same_bits_under_load_on_every_isa(tmp_path, name, kind):
    ggufs.write(ggufs.random_model(name, wide=True), path := tmp_path / "m.gguf", kind)
    rng = random.Random(name)
    prompts, params = (each[:4] for each in random_requests(rng))
    with LLM(path, **ALONE) as llm:
        solo = [answer(llm.generate([p], s)[0]) for p, s in zip(prompts, params, strict=True)]
    # This family's files leave a matrix in float32, whose last bits depend on the instruction set.
    for isa in native.supported_isas() if name != "qwen3_5_moe" else ["auto"] * 2:
        options = random_options(rng) | {"isa": isa, "speculate": "auto", "threads": 2}
        with LLM(path, draft_model=rng.choice([None, path]), **options) as llm:
            make_guesses_cheap(llm)
            assert list(map(answer, llm.generate(prompts, params))) == solo, options
