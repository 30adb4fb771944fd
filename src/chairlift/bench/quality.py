"""What each precision does to the model's predictions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.backends.native.backend import NativeBackend
from chairlift.cache.layout import blocks_for
from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.loading.fitted import fitted_weights
from chairlift.models.model import Model
from chairlift.scheduling.batch import trial_batch
from chairlift.scheduling.shape import Shape

WINDOW = 512

Logits = Callable[[list[int]], NDArray[np.float32]]  # one row for each token of a window


def native_logits(model: Model, options: EngineOptions, weights: str) -> tuple[Logits, int]:
    """The model at one precision, and the bytes that its weights take."""
    footprint = NativeBackend.footprint(model.graph, replace(options, weights=weights))
    blocks, packed = blocks_for(WINDOW), fitted_weights(model, footprint)
    backend = NativeBackend(model.graph, footprint, blocks, WINDOW, packed)

    def logits(tokens: list[int]) -> NDArray[np.float32]:
        return backend.logits(trial_batch(Shape(), [(tokens, 0)], footprint.layout, blocks, True))

    return logits, footprint.weight_bytes


@contextmanager
def exact_logits(model: Model, options: EngineOptions, tokens: list[int]) -> Iterator[Logits]:
    """float32's for a text's windows, kept on disk so that only one model need be in memory."""
    logits, _ = native_logits(model, replace(options, kv_cache_dtype="auto"), "float32")
    with TemporaryDirectory() as folder:
        paths = {tuple(w): Path(folder, f"{i}.npy") for i, w in enumerate(_windows(tokens))}
        for window, path in paths.items():
            np.save(path, logits(list(window)))
        del logits
        yield lambda window: np.load(paths[tuple(window)])


def compare(
    tokens: list[int], truth: Logits, schemes: Mapping[str, tuple[Logits, int]]
) -> list[dict[str, Any]]:
    """Mean KL divergence from `truth` and top-1 agreement with it, over every position."""
    if not tokens:
        raise OptionError("the text is empty")
    totals = {name: np.zeros(2) for name in schemes}
    for window in _windows(tokens):
        expected = _log_softmax(truth(window))
        chances, best = np.exp(expected), expected.argmax(-1)
        for name, (logits, _) in schemes.items():
            got = _log_softmax(logits(window))
            divergence = (chances * (expected - got)).sum(dtype=np.float64)
            totals[name] += divergence, (got.argmax(-1) == best).sum()
    return [
        {
            "weights": name,
            "megabytes": schemes[name][1] / 1e6,
            "kl": float(total[0] / len(tokens)),
            "top1_agreement": float(total[1] / len(tokens)),
            "tokens": len(tokens),
        }
        for name, total in totals.items()
    ]


def _windows(tokens: list[int]) -> list[list[int]]:
    return [tokens[first : first + WINDOW] for first in range(0, len(tokens), WINDOW)]


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
