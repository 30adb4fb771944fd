"""Random requests and options, for comparing an answer under load with the solo run's."""

from helpers import random_prompts

from chairlift import SamplingParams

ALONE = {
    "slots": 1,
    "threads": 1,
    "prefix_cache": False,
    "speculate": "off",
    "prefill_budget": 1024,
}


def random_requests(rng):
    """Small alphabets repeat themselves, so that speculation has something to find."""
    stem = random_prompts([300], rng.random())[0]
    prompts, params = [], []
    for _ in range(10):
        ending = random_prompts([rng.randint(1, 40)], rng.random(), rng.choice([3, 256]))[0]
        prompts.append(stem[: rng.choice([0, 31, 32, 64, 100, 290])] + ending)
        params.append(
            SamplingParams(
                max_tokens=rng.randint(1, 90),
                temperature=rng.choice([0, 0, 0.3, 1.0]),
                top_p=rng.choice([1, 0.8]),
                top_k=rng.choice([0, 5]),
                seed=rng.randrange(100),
                n=rng.choice([1, 1, 3]),
                logit_bias=rng.choice([{}, {0: 9, 1: 8}]),
                frequency_penalty=rng.choice([0, 0, 0.02]),
                repetition_penalty=rng.choice([1, 1, 1.1]),
                stop=rng.choice([[], ['"!"']]),
                logprobs=2,
                prompt_logprobs=rng.choice([None, None, 1]),
                priority=rng.choice([0, 0, -1, 1]),
            )
        )
    return prompts, params


def random_options(rng):
    policy = rng.choice(["continuous", "continuous", "interleaved", "static"])
    return {
        "policy": policy,
        "slots": rng.choice([2, 5, 32]),
        "threads": rng.choice([1, 2, 3, 17, 64]),
        "prefill_budget": rng.choice([1, 7, 32, 100, 512]),
        "kv_cache_tokens": rng.choice([448, 448, 640, 8192]),
        "prefix_cache": rng.random() < 0.7,
        "preemption": rng.choice(["auto", "swap", "recompute"]),
        "speculate": rng.choice(["auto", "auto", "off"]),
        "max_gap_ms": rng.choice([0, 1]) if policy == "continuous" else 0,
    }
