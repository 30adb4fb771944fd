"""Scores for labels, from an embedder's vectors."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from chairlift.engine.rounds import Rounds
from chairlift.engine.vectors import vectors_of
from chairlift.errors import RequestError, blaming
from chairlift.inputs.processor import InputProcessor
from chairlift.labelling.calibration import Floats
from chairlift.labelling.problem import Problem, Surroundings
from chairlift.labelling.sample import ENOUGH_ROWS
from chairlift.labelling.vector_model import VectorModel, unit
from chairlift.messages import PoolingRequest

log = logging.getLogger("chairlift")

Windows = Sequence[PoolingRequest]  # the parts of one text, each of which fits the context

_MOST_TOKENS = 8192  # of a text that are read
_AT_ONCE = 1024  # texts
# Leads in cosine between which an embedder goes from no use to full use. By names alone, tone has
# about 0.04, and topics 0.15 to 0.45.
_NO_LEAD, _FULL_LEAD = 0.06, 0.14
_CATCH_ALL = re.compile(
    r"others?|none( of (these|the above))?|neither|misc(ellaneous)?|unknown|unrelated|irrelevant"
    r"|(some|any)thing else|off.topic|sonstiges?|andere[rs]?|otr[oa]s?|autres?",
    re.IGNORECASE,
)
_UNRELATED = (
    "The bridge was closed for repairs until spring.",
    "Whisk the eggs before you add the flour.",
    "Who won the second match?",
    "Prices rose by three percent last year.",
    "She has played the cello since she was six.",
    "Restart the router and try again.",
    "Owls hunt at night.",
    "The court will give its ruling on Monday.",
    "Take one tablet after each meal.",
    "I would like a window seat, please.",
    "Glaciers carve deep valleys.",
    "Homework is due before the holidays.",
)


class TextReader(NamedTuple):
    """Makes an embedder's requests. It can be pickled."""

    inputs: InputProcessor
    surroundings: Surroundings

    def windows(self, text: str) -> Windows:
        return self.inputs.pooling.to_embed_in_windows(text, _MOST_TOKENS)


class EmbeddingScorer:
    """`fit` has to be run first."""

    def __init__(self, inputs: InputProcessor, problem: Problem) -> None:
        inputs.model.require("embed")
        self.reader = TextReader(inputs, problem.surroundings)
        self._problem, self._width = problem, inputs.model.width
        self._common = np.zeros(self._width)

    def fit(self, sample: Sequence[str]) -> Rounds[None]:
        """`sample` has texts without their surroundings."""
        problem, examples = self._problem, self._problem.in_turns()
        self._common = _common_part((yield from self._embed(_UNRELATED, "text")))
        names = yield from self._embed(problem.described, "label")
        texts = [problem.surroundings.remove(example.prompt) for example in examples]
        vectors = yield from self._embed(texts, "example")
        readable = []
        for text in sample:
            with suppress(RequestError):  # which its row will report
                readable.append(self.reader.windows(text))
        self.sample = yield from self.vectors(readable)

        column = {label: index for index, label in enumerate(problem.labels)}
        marks = np.zeros((len(examples), len(column)), bool)
        for row, example in enumerate(examples):
            marks[row, [column[label] for label in example.labels]] = True
        unlabelled = self.sample if len(self.sample) >= ENOUGH_ROWS else self.sample[:0]
        catch_alls = np.array([bool(_CATCH_ALL.fullmatch(x)) for x in problem.spoken.values()])
        balanced = not problem.multi_label
        self.model = VectorModel(names, vectors, marks, unlabelled, catch_alls, balanced)
        self.marks = marks[: len(self.model.held_out)]  # of the examples that it holds out

        # It is trusted if the names set the rows apart, or if the examples find their own labels.
        by_names = self.sample @ names.T
        single = self.marks.sum(1) == 1
        lead = max(
            _lead(by_names, by_names.argmax(1)),
            _lead(self.model.held_out_cosines[single], self.marks[single].argmax(1)),
        )
        self.trust = float(np.interp(lead, [_NO_LEAD, _FULL_LEAD], [0, 1]))

    def vectors(self, texts: Sequence[Windows]) -> Rounds[Floats]:
        """A long text's is the mean of its windows'."""
        if not texts:
            return np.zeros((0, self._width))
        outputs = yield [window for windows in texts for window in windows]
        of_windows = unit(
            np.vstack([vectors_of([each], self._width) for each in outputs], dtype=float)
        )
        starts = np.cumsum([0, *map(len, texts[:-1])])
        return unit(unit(np.add.reduceat(of_windows, starts)) - self._common)

    def _embed(self, texts: Sequence[str], what: str) -> Rounds[Floats]:
        vectors = np.zeros((len(texts), self._width))
        for first in range(0, len(texts), _AT_ONCE):
            if first and first % (10 * _AT_ONCE) == 0:
                log.info("%s of %s %ss are embedded", f"{first:,}", f"{len(texts):,}", what)
            some = []
            for index, text in enumerate(texts[first : first + _AT_ONCE], first):
                with blaming(what, index):
                    some.append(self.reader.windows(text))
            vectors[first : first + _AT_ONCE] = yield from self.vectors(some)
        return vectors


def _common_part(unrelated: Floats) -> Floats:
    """What all of an embedder's vectors share. Without it, every embedder's cosines are alike.

    Unrelated texts have a cosine near 0 for some, and near 0.8 for others.
    """
    mean, count = unrelated.mean(0), len(unrelated)
    cosine = (count * (mean @ mean) - 1) / (count - 1)
    return mean * max(cosine, 0) / max(mean @ mean, 1e-12)


def _lead(cosines: Floats, chosen: np.ndarray) -> float:
    """How far the chosen labels are ahead of the others, less what chance could explain."""
    rows, labels = cosines.shape
    if not rows:
        return 0.0
    leads = (cosines[np.arange(rows), chosen] - cosines.mean(1)) * labels / (labels - 1)
    return float(leads.mean() - max(leads.std(), _NO_LEAD) / np.sqrt(rows))
