"""The sampling settings that a model's makers chose, from generation_config.json."""

import logging
from collections.abc import Mapping
from typing import Any

from chairlift.errors import ModelError, RequestError
from chairlift.request import SamplingParams

# Both with the values at which they change nothing.
_APPLIED = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_NOT_APPLIED = {
    **dict.fromkeys(("begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("mirostat", "xtc_probability"), 0),
    "stop_strings": None,
    "typical_p": 1,
    "num_beams": 1,
}
_NEVER = -1e9  # as a bias, at any temperature

log = logging.getLogger("chairlift")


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
