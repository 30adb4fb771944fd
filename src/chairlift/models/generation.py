"""The sampling settings that a model's makers chose, from generation_config.json."""

import logging
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from chairlift.errors import ModelError, RequestError
from chairlift.graph.graph import SequenceBias
from chairlift.request import SamplingParams

# Each key, with the value at which it changes nothing.
_APPLIED = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_NOT_APPLIED = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("mirostat", "xtc_probability"), 0),
    "begin_suppress_tokens": None,
    "typical_p": 1,
    "num_beams": 1,
}
_NEVER = -1e9  # as a bias, at any temperature

log = logging.getLogger("chairlift")


class Rules(NamedTuple):
    """What a model's makers want of every answer. A request's own come on top."""

    stop: tuple[str, ...] = ()
    logit_bias: Mapping[int, float] = {}
    banned_runs: tuple[tuple[int, ...], ...] = ()  # of several tokens
    sequence_bias: SequenceBias = ()  # on runs of several tokens


def sampling_defaults(name: str, generation: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    stated = {key: generation[key] for key in _APPLIED if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        stated["temperature"] = 0.0
    try:
        SamplingParams(**stated)
    except RequestError as error:
        raise ModelError(f"in generation_config.json, {error}") from None
    if suppressed := generation.get("suppress_tokens"):
        if not isinstance(suppressed, list) or {*map(type, suppressed)} != {int}:
            raise ModelError("in generation_config.json, suppress_tokens must be a list of ids")
        stated["logit_bias"] = {token: _NEVER for token in suppressed if 0 <= token < vocabulary}
    if left := [key for key, off in _NOT_APPLIED.items() if (generation.get(key) or off) != off]:
        log.warning("%s sets %s, which chairlift does not apply", name, ", ".join(left))
    return _APPLIED | stated


def rules_of(generation: Mapping[str, Any], vocabulary: int, ends: Set[int]) -> Rules:
    """As in transformers, a token that `ends` an answer cannot be banned."""
    try:
        stop = SamplingParams(stop=generation.get("stop_strings") or ()).stop
        biased = [(ids, float(bias)) for ids, bias in generation.get("sequence_bias") or ()]
        banned = [ids for ids in generation.get("bad_words_ids") or () if not {*ids} <= ends]
        biased += [(ids, _NEVER) for ids in banned if len(ids) == 1]
        runs = tuple(tuple(map(int, ids)) for ids in banned if len(ids) > 1)
        biases = {int(ids[0]): max(bias, _NEVER) for ids, bias in biased if len(ids) == 1}
        longer = [(tuple(map(int, ids)), bias) for ids, bias in biased if len(ids) > 1]
    except (RequestError, TypeError, ValueError, LookupError) as error:
        raise ModelError(
            "in generation_config.json, stop_strings, sequence_bias or bad_words_ids makes no "
            f"sense: {error}"
        ) from None
    known = {i: bias for i, bias in biases.items() if 0 <= i < vocabulary}
    banned_runs = tuple(run for run in runs if 0 <= run[-1] < vocabulary)
    sequence_bias = tuple(
        (run, max(bias, _NEVER)) for run, bias in longer if 0 <= min(run) <= max(run) < vocabulary
    )
    return Rules(tuple(stop), known, banned_runs, sequence_bias)
