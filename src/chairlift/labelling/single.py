"""One label for each row: from an embedder, a language model, or both."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from chairlift.engine.rounds import Rounds, together
from chairlift.errors import ContextError, RequestError, brief
from chairlift.inputs.processor import InputProcessor
from chairlift.labelling.calibration import (
    ENOUGH_EXAMPLES,
    LEAST_WEIGHT,
    Fit,
    Floats,
    estimated_shares,
    fit,
    matching_offsets,
    softmax,
)
from chairlift.labelling.defaults import ENGLISH_EMBEDDER, FEW_LABELS, is_foreign
from chairlift.labelling.embedding import EmbeddingScorer, TextReader
from chairlift.labelling.language import LanguageScorer
from chairlift.labelling.method import (
    VERSION,
    Classification,
    Encoded,
    Encoder,
    Method,
    rounded,
)
from chairlift.labelling.problem import Problem, checked_prompt
from chairlift.labelling.sample import ENOUGH_ROWS, count_within

# A language model is slow, so these bound what it reads before the first row.
_SHOWN_EXAMPLES = 8  # or two for each label, if that is more
_TRIAL_ROWS = 96
_TRIAL_CHARACTERS = 40_000

_GOOD_ENOUGH = 0.9  # an embedder that finds so many of each label's examples needs no help
_WORTH_A_MODEL = 0.02  # the fall in loss for which the language model is asked too
_AMONG_MANY = 0.55  # the embedder's weight, which would be too sure of itself at 1
_BESIDE_INSTRUCTIONS = 0.3  # its most, where the task is one that it cannot read
_FOREIGN_WEIGHT = 0.25  # of its usual one, for a row that the embedder can hardly read


@dataclass(frozen=True)
class _RowEncoder:
    reader: TextReader | None
    language: LanguageScorer | None
    always_asks: bool  # the language model, and not only for a foreign row

    def __call__(self, prompt: str) -> Encoded:
        checked_prompt(prompt)
        texts, prompts, foreign = [], [], False
        if self.reader:
            text, model = self.reader.surroundings.remove(prompt), self.reader.inputs.model
            texts = [self.reader.windows(text)]
            if self.language and model.root == ENGLISH_EMBEDDER:
                foreign = is_foreign(text, model.tokenizer)
        if self.language and (self.always_asks or foreign):
            try:
                prompts = [self.language.encode(prompt)]
            except ContextError:
                if not texts:
                    raise
        return Encoded(texts, prompts, foreign)


class SingleLabeller:
    """A `Labeller`. It needs at least one of the models."""

    method: Method
    encode: Encoder

    def __init__(
        self,
        problem: Problem,
        language: InputProcessor | None,
        embedder: InputProcessor | None,
        version: int = VERSION,
    ) -> None:
        self._problem, self._labels = problem, [*problem.labels]
        self._embedder = EmbeddingScorer(embedder, problem) if embedder else None
        self._examples = problem.in_turns(repeats=version == 1)
        self._language = None
        if language and version == 1:
            self._language = LanguageScorer(language, problem, self._examples)
        elif language:
            shown = self._examples[: self._to_show()]
            try:
                self._language = LanguageScorer(language, problem, shown, drops_examples=True)
            except ContextError:  # the labels alone are too many for it
                if not embedder:
                    raise

    def start(self, sample: list[str], begun: Method | None = None) -> Rounds[None]:
        if self._embedder and (not begun or begun.embedder):
            yield from self._embedder.fit([*map(self._problem.surroundings.remove, sample)])
        if begun:
            return (yield from self._adopt(begun))
        method, calibrated = yield from self._weigh_models()
        if lacking := self._problem.lacking:
            method.reasons.append(
                f"no example has {brief(', '.join(lacking))}, which may be missed"
            )
        if self._problem.instructs and not method.language_model:
            method.reasons.append("the embedder reads only the rows, and not the instructions")
        yield from self._adopt(method)
        self.method = yield from self._with_shares(sample, calibrated)

    def label(self, row: Encoded) -> Rounds[Classification]:
        chances = softmax((yield from self._score(row)) + self.method.offsets)
        best = self._labels[chances.argmax()]
        return Classification(best, dict(zip(self._labels, chances.tolist(), strict=True)), [best])

    def _score(self, row: Encoded) -> Rounds[Floats]:
        """Without the offsets, or a rare label would never be put to the language model."""
        embedder, language_model = self.method.embedder, self.method.language_model
        if row.foreign:
            embedder, language_model = _FOREIGN_WEIGHT * embedder, language_model or 1.0
        scores = None
        if self._embedder and row.texts:
            vectors = yield from self._embedder.vectors(row.texts)
            scores = embedder * self._embedder.model.scores(vectors)[0]
        if self._language and row.prompts:
            scores = yield from self._language.score(row.prompts[0], scores, language_model)
        assert scores is not None
        return scores

    def _adopt(self, method: Method) -> Rounds[None]:
        """With few labels the language model is soon ready, so it stands by for foreign rows."""
        self.method = method
        reader = self._embedder.reader if self._embedder and method.embedder else None
        language = self._language
        if not method.language_model and len(self._labels) > FEW_LABELS:
            language = None
        if language:
            yield from language.calibrate()
        self.encode = _RowEncoder(reader, language, always_asks=method.language_model > 0)

    def _to_show(self) -> int:
        """How many examples go into the language model's prompt. The next ones test it."""
        count, least = len(self._examples), 2 * len(self._labels)
        if count < least + ENOUGH_EXAMPLES:
            return count
        return max(least, min(count - _TRIAL_ROWS, _SHOWN_EXAMPLES))

    def _weigh_models(self) -> Rounds[tuple[Method, bool]]:
        """And whether examples have calibrated the method."""
        embedder, language = self._embedder, self._language
        alone, many = None, len(self._labels) > FEW_LABELS
        # A trial cannot show which of two models finds a label that no example has.
        tries = not (self._problem.lacking and embedder and language)
        if tries and embedder and len(embedder.marks) >= ENOUGH_EXAMPLES:
            alone = fit([embedder.model.held_out], [1.0], embedder.marks.argmax(1))
            if not language or alone.recall >= _GOOD_ENOUGH:
                reason = f"labelled by the embedder, {_right(alone, len(embedder.marks))}"
                return _calibrated(alone.offsets, reason, embedder=alone.weights[0]), True
        if tries and language and (tried := (yield from self._try_models(language, alone))):
            return tried, True

        trust = embedder.trust if embedder else 0.0
        if self._problem.instructs and not self._examples and not many:
            trust = min(trust, _BESIDE_INSTRUCTIONS)
        if not language or (many and trust == 1):
            weights, reason = (_AMONG_MANY if many else 1.0, 0.0), "labelled by the embedder"
            reason += ", which tells so many labels apart better" if language else ""
        elif not embedder:
            weights, reason = (0.0, 1.0), "labelled by the language model"
        elif not trust:
            weights = 0.0, 1.0
            reason = "labelled by the language model, since the embedder cannot tell these apart"
        else:
            weights = round(trust, 2), round(1 - trust / 2, 2)
            reason = "labelled by both models, since the embedder only partly tells these apart"
            if trust == 1:
                reason = "labelled by the embedder, and by the language model where it is unsure"
        method = Method(
            embedder=weights[0],
            language_model=weights[1],
            offsets=[0.0] * len(self._labels),
            reasons=[reason, "the confidence is not calibrated: that needs more examples"],
        )
        return method, False

    def _try_models(self, language: LanguageScorer, alone: Fit | None) -> Rounds[Method | None]:
        """On examples that the language model is not shown. None if there are too few."""
        prompts = {}
        unseen = [each.prompt for each in self._examples[language.shown :][:_TRIAL_ROWS]]
        unseen = unseen[: count_within(unseen, _TRIAL_CHARACTERS, ENOUGH_EXAMPLES)]
        for index, prompt in enumerate(unseen, language.shown):
            with suppress(RequestError):
                prompts[index] = language.encode(prompt)
        truths = np.array([self._labels.index(self._examples[i].labels[0]) for i in prompts])
        if len(prompts) < ENOUGH_EXAMPLES or len(set(truths)) < 2:
            return None
        yield from language.calibrate()
        spoken = np.array((yield from together(map(language.score, prompts.values()))))
        of_language = fit([spoken], [1.0], truths)
        if not self._embedder or not alone:
            reason = f"labelled by the language model, {_right(of_language, len(truths))}"
            return _calibrated(of_language.offsets, reason, language_model=of_language.weights[0])

        embedded = self._embedder.model.held_out[[*prompts]]
        of_embedder = fit([embedded], alone.weights.tolist(), truths)
        both = fit([embedded, spoken], [alone.weights[0], 0.75], truths)
        why = (
            f"of {len(truths)} held-out examples, the embedder gets {of_embedder.accuracy:.0%} "
            f"right, the language model {of_language.accuracy:.0%}, and both {both.accuracy:.0%}"
        )
        embedder, language_model = both.weights
        if language_model < LEAST_WEIGHT or of_embedder.loss < both.loss + _WORTH_A_MODEL:
            reason = f"labelled by the embedder: {why}"
            return _calibrated(alone.offsets, reason, embedder=alone.weights[0])
        if embedder < LEAST_WEIGHT:
            reason = f"labelled by the language model: {why}"
            return _calibrated(of_language.offsets, reason, language_model=of_language.weights[0])
        reason = f"labelled by both models: {why}"
        return _calibrated(both.offsets, reason, embedder=embedder, language_model=language_model)

    def _with_shares(self, sample: Sequence[str], calibrated: bool) -> Rounds[Method]:
        """A language model's bias looks like a skew, so only a calibrated one estimates shares."""
        method, priors = self.method, self._problem.priors
        scores = None
        if method.language_model and (priors or calibrated) and len(sample) >= ENOUGH_ROWS:
            scores = yield from self._score_some(sample)
        elif self._embedder and method.embedder >= method.language_model:
            scores = method.embedder * self._embedder.model.scores(self._embedder.sample)
        if scores is not None:
            scores = scores + method.offsets if len(scores) >= ENOUGH_ROWS else None

        if priors:
            shares, source = np.array(priors), "are the priors that were given"
        else:
            counts = Counter(example.labels[0] for example in self._problem.examples)
            usual = counts.total() / max(len(counts), 1)  # for a label that has no example
            shares = np.array([counts.get(label, usual) + 2.0 for label in self._labels])
            shares, source = shares / shares.sum(), "are taken from the examples"
            if scores is not None:
                shares = estimated_shares(scores, shares, steps=3 if calibrated else 1)
                source = f"are estimated from {len(scores):,} rows"
            elif shares.min() == shares.max():
                source = "are taken to be equal: give priors if they are not"
        offsets = np.log(shares * len(shares))
        if priors and scores is not None:
            offsets = matching_offsets(scores, shares)
        return replace(
            method,
            offsets=rounded(offsets + method.offsets),
            shares=dict(zip(self._labels, rounded(shares), strict=True)),
            reasons=[*method.reasons, f"the labels' shares {source}"],
        )

    def _score_some(self, sample: Sequence[str]) -> Rounds[Floats]:
        rows = []
        for prompt in sample[: count_within(sample[:_TRIAL_ROWS], _TRIAL_CHARACTERS, ENOUGH_ROWS)]:
            with suppress(RequestError):  # which its row will report
                rows.append(self.encode(prompt))
        return np.array((yield from together(map(self._score, rows))))


def _calibrated(offsets: Floats, reason: str, **weights: float) -> Method:
    least = {name: max(round(float(w), 3), LEAST_WEIGHT) for name, w in weights.items()}
    return Method(
        embedder=least.get("embedder", 0.0),
        language_model=least.get("language_model", 0.0),
        offsets=rounded(offsets),
        reasons=[reason, "the confidence is calibrated on those examples"],
    )


def _right(found: Fit, examples: int) -> str:
    return f"which gets {found.accuracy:.0%} of {examples:,} held-out examples right"
