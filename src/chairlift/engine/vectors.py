"""From the last outputs of pooling requests to embeddings, or to a ranking."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.errors import RequestError, blaming, brief
from chairlift.messages import EngineOutput


@dataclass(frozen=True)
class Ranked:
    """A document's place among those given, and how well it answers the query."""

    index: int
    score: float


def vectors_of(outputs: Iterable[EngineOutput], width: int) -> NDArray[np.float32]:
    """In the order of the requests. It raises the first one's error."""
    ordered = sorted(outputs, key=lambda output: output.request.index)
    for output in ordered:
        if output.error:
            raise output.error
    rows = np.array([output.vector for output in ordered], np.float32).reshape(-1, width)
    for row in np.flatnonzero(~np.isfinite(rows).all(1)):
        with blaming("text", ordered[row].request.index):
            raise RequestError("the model gave a value that is not finite")
    return rows


def ranking_of(outputs: Iterable[EngineOutput], top_n: int | None, raw: bool) -> list[Ranked]:
    """Scores are from 0 to 1, unless they are the `raw` logits."""
    logits = vectors_of(outputs, 1)[:, 0].astype(float)
    scores = (logits if raw else np.exp(-np.logaddexp(0, -logits))).tolist()
    order = np.argsort(-logits, kind="stable")[:top_n].tolist()
    return [Ranked(index, scores[index]) for index in order]


def checked_top_n(top_n: Any) -> int | None:
    if top_n is not None and (not isinstance(top_n, int | np.integer) or top_n < 0):
        raise RequestError(f"top_n must be a count, not {brief(top_n)}", param="top_n")
    return int(top_n) if top_n else None
