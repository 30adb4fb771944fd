"""With integer weights, an upgrade changes no bit of an answer, on any processor.

A change of arithmetic has to be deliberate: run this file, with PYTHONPATH=tests, to record anew.
"""

import hashlib
import json
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import VARIANTS, random_model, save, stored_tensors
from helpers import SAMPLES, case, greedy, random_prompts

from chairlift import LLM, SamplingParams

RECORD = SAMPLES / "bits.json"
# Only a deep model has the spare bytes to widen several matrices.
MODELS = VARIANTS | {"deep": ("llama", {"num_hidden_layers": 8})}
PRECISIONS = ("int8", "int7", "int4")
SAMPLED = SamplingParams(
    max_tokens=12, temperature=0.9, top_p=0.9, seed=1, repetition_penalty=1.2, logprobs=2
)


def checkpoint(name, folder):
    """From a generator's raw bits, which no version of torch or NumPy draws differently."""
    model, bits = random_model(*MODELS[name]), np.random.PCG64(0)
    for label, tensor in sorted(stored_tensors(model)):
        noise = torch.tensor((bits.random_raw(tensor.numel()) >> 56).astype(int) - 128) / 512
        tensor.data = noise.reshape(tensor.shape) + ("norm" in label or "scalar" in label)
    return save(model, folder)


def answers(folder, weights):
    with LLM(folder, weights=weights, threads=2) as llm:
        scored, sampled = llm.generate(
            random_prompts([300, 9]), [greedy(4, logprobs=0, prompt_logprobs=0), SAMPLED]
        )
    everything = json.dumps([scored.prompt_logprobs, sampled.top_logprobs])
    return {
        "tokens": scored.token_ids + sampled.token_ids,
        "logprobs": scored.logprobs + sampled.logprobs,
        "others": hashlib.sha256(everything.encode()).hexdigest(),
    }


def each_precision(name, folder):
    checkpoint(name, folder)
    return {weights: answers(folder, weights) for weights in PRECISIONS}


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        case(name, weights, quick=weights != "int4" or name in ("deep", "qwen3_5_moe", "gpt_oss"))
        for name, weights in product(MODELS, PRECISIONS)
    ],
)
def test_answers_keep_their_recorded_bits(tmp_path, name, weights):
    recorded = json.loads(RECORD.read_text())[name][weights]
    assert answers(checkpoint(name, tmp_path), weights) == recorded


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        lines = [f'"{n}": {json.dumps(each_precision(n, Path(root, n)))}' for n in MODELS]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
