"""Compares a checkpoint's logprobs with those of transformers."""

import torch
from checkpoints import oracle_logprobs
from helpers import greedy, random_prompts
from safetensors.torch import load_file, save_file

from chairlift import LLM

BACKENDS = ["native", "reference"]


def assert_matches(folder, oracle, prompts=None, **options):
    """Two slots and a small budget make requests join and leave at different positions."""
    prompts = prompts or random_prompts([5, 300, 33, 1, 70])
    params = [
        greedy(4 + 3 * i, logprobs=1, prompt_logprobs=0, ignore_eos=True)
        for i in range(len(prompts))
    ]
    usual = {"weights": "float32", "slots": 2, "prefill_budget": 37}
    if options.get("backend") != "reference":
        usual["threads"] = 2
    with LLM(folder, **usual | options) as llm:
        results = llm.generate(prompts, params)
    for result in results:
        tokens = result.prompt_token_ids + result.token_ids
        expected = oracle_logprobs(oracle, tokens)[:-1]
        ours = torch.tensor(result.prompt_logprobs[1:] + result.logprobs)
        assert (ours - expected[range(len(ours)), tokens[1:]]).abs().max() < 0.002
        assert result.token_ids == expected[-len(result.token_ids) :].argmax(-1).tolist()


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
