"""From one row of logits to a token."""

import numpy as np

from chairlift.backends.reference.cache import Array
from chairlift.graph.graph import SequenceBias
from chairlift.request import SamplingParams
from chairlift.scheduling.batch import SampledToken
from chairlift.scheduling.sequence import NO_TOKEN


def score(logits: Array, token: int, alternatives: int | None) -> SampledToken:
    """Logprobs are those of the raw distribution, whatever the sampling settings."""
    if not np.isfinite(logits).all():
        return NO_TOKEN, 0.0, []
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = np.argsort(-logprobs, kind="stable")[:alternatives].tolist() if alternatives else []
    return token, float(logprobs[token]), [(other, float(logprobs[other])) for other in best]


def adjust(
    logits: Array,
    params: SamplingParams,
    history: list[int],
    prompt_length: int,
    sequence_bias: SequenceBias,
) -> Array:
    logits = logits.astype(np.float64)
    for token, bias in params.logit_bias.items():
        logits[token] += bias
    for (*before, token), bias in sequence_bias:
        if history[-len(before) :] == before:
            logits[token] += bias
    seen, penalty = np.unique(history), params.repetition_penalty or 1.0
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = np.bincount(np.array(history[prompt_length:], int), minlength=len(logits))
    return logits - counts * params.frequency_penalty - (counts > 0) * params.presence_penalty


def restrict(logits: Array, mask: bytes) -> Array:
    if not mask:
        return logits
    allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: len(logits)]
    return np.where(allowed, logits, -np.inf)


def draw(logits: Array, params: SamplingParams, uniform: float) -> int:
    if not np.isfinite(logits.max()):
        return NO_TOKEN
    if not params.temperature:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / params.temperature)
    weights[weights < (params.min_p or 0)] = 0
    if 0 < (params.top_k or 0) < len(weights):
        weights[weights < np.sort(weights)[-(params.top_k or 0)]] = 0
    ranked = np.sort(weights)[::-1]
    mass = ranked.cumsum()
    weights[weights < ranked[np.searchsorted(mass, (params.top_p or 1) * mass[-1])]] = 0
    mass = weights.cumsum()
    return int(np.searchsorted(mass, uniform * mass[-1], side="right"))
