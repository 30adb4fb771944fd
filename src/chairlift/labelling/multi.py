"""Any number of labels for each row, each with a probability of its own."""

import re
from dataclasses import dataclass, replace

import numpy as np

from chairlift.engine.rounds import Rounds, together
from chairlift.inputs.processor import InputProcessor
from chairlift.labelling.calibration import (
    ENOUGH_EXAMPLES,
    LEAST_WEIGHT,
    Floats,
    fit,
    sigmoid,
    softmax,
)
from chairlift.labelling.defaults import FEW_LABELS
from chairlift.labelling.embedding import EmbeddingScorer, TextReader
from chairlift.labelling.language import BLANKS, LanguageScorer
from chairlift.labelling.method import Classification, Encoded, Encoder, Method, rounded
from chairlift.labelling.problem import Example, Problem, Surroundings, checked_prompt
from chairlift.labelling.sample import SAMPLE_ROWS

_BOUNDARY = re.compile(r"(?<=[.?!;])\s+|(?<=[\u3002\uff01\uff1f])|\n")
_CONJUNCTION = re.compile(r",?\s+(?:and also|and|but|also|plus)\s+", re.IGNORECASE)
_CLAUSE_WORDS = 4  # with fewer on either side, a conjunction joins no clauses
_MOST_PARTS = 32
_MOST_CHARACTERS = 2**16
_UNCALIBRATED_WEIGHT = 0.7
_NEAR, _NEAR_WIDTH = 0.35, 0.05  # the cosine from which a part is about a label at all
_MIXED_SHARE = 0.1  # of the examples, from which they show how labels go together
_FIRM = 3.0  # the log of the odds of a firm answer
_SHOWN_EXAMPLES = 16
_INSTRUCTION = "Read the user's message, and answer the question at its end with Yes or No."


def parts_of(text: str) -> list[str]:
    """Its sentences and long clauses, or runs of them if there are many."""
    parts = []
    for sentence in filter(str.strip, _BOUNDARY.split(text[:_MOST_CHARACTERS])):
        clauses = _CONJUNCTION.split(sentence)
        are_long = all(len(clause.split()) >= _CLAUSE_WORDS for clause in clauses)
        parts += clauses if are_long else [sentence]
    run = max(-(-len(parts) // _MOST_PARTS), 1)
    return [" ".join(parts[i : i + run]) for i in range(0, len(parts), run)] or [text]


@dataclass(frozen=True)
class _TextEncoder:
    reader: TextReader
    whole: bool

    def __call__(self, prompt: str) -> Encoded:
        text = self.reader.surroundings.remove(checked_prompt(prompt))
        return Encoded([*map(self.reader.windows, [text] if self.whole else parts_of(text))], [])


@dataclass(frozen=True)
class _PromptEncoder:
    """Gives a question for each label, and then each part of the text."""

    asker: LanguageScorer
    questions: list[str]
    chooser: LanguageScorer
    surroundings: Surroundings

    def __call__(self, prompt: str) -> Encoded:
        parts = parts_of(self.surroundings.remove(checked_prompt(prompt)))
        asked = [self.asker.encode(prompt + each) for each in self.questions]
        return Encoded([], asked + [self.chooser.encode(self.surroundings.add(x)) for x in parts])


class MultiLabeller:
    """A `Labeller` that works in one of three ways.

    - An embedder labels each sentence, and the row gets all their labels.
    - Where the examples show how labels go together, it judges the whole row for each label.
    - A language model labels each sentence too, and is asked of each label whether it fits.
    """

    method: Method
    encode: Encoder

    def __init__(
        self, problem: Problem, language: InputProcessor | None, embedder: InputProcessor | None
    ) -> None:
        self._problem, self._labels, self._inputs = problem, [*problem.labels], language
        self._embedder = EmbeddingScorer(embedder, problem) if embedder else None
        self._examples = examples = problem.in_turns()
        mixed = sum(len(example.labels) != 1 for example in examples)
        enough = len(examples) >= ENOUGH_EXAMPLES and mixed >= _MIXED_SHARE * len(examples)
        self._whole = enough and len(self._labels) <= FEW_LABELS

    def start(self, sample: list[str], begun: Method | None = None) -> Rounds[None]:
        if embedder := self._embedder:
            bare = self._problem.surroundings.remove
            parts = [part for each in sample for part in parts_of(bare(each))]
            yield from embedder.fit(parts[:SAMPLE_ROWS])
            suits = begun.embedder > 0 if begun else self._whole or embedder.trust >= 0.5
            if suits or not self._inputs:
                self.encode = _TextEncoder(embedder.reader, self._whole)
                self.method = begun or self._weigh(embedder)
                return
        assert self._inputs
        self.encode = self._prompts(self._inputs)
        yield from self._chooser.calibrate()
        self.method = begun or (yield from self._measure_bias())

    def label(self, row: Encoded) -> Rounds[Classification]:
        method = self.method
        if self._embedder and row.texts:
            model, vectors = self._embedder.model, (yield from self._embedder.vectors(row.texts))
            if self._whole:
                chances = sigmoid(method.embedder * model.ridge(vectors)[0] + method.offsets)
            else:
                among = softmax(method.embedder * model.scores(vectors) + method.offsets)
                near = sigmoid((model.cosines(vectors) - _NEAR) / _NEAR_WIDTH)
                chances = (among * near).max(0)
        else:
            # A small model answers every question alike, so its choices for the parts decide. A
            # large one can add a label with a firm yes, or take one away with a firm no.
            yes = yield from self._ask(row)
            chosen = yield from together(map(self._chooser.score, row.prompts[len(yes) :]))
            among = softmax(np.array(chosen)).max(0)
            allowed = np.minimum(among, sigmoid(yes + _FIRM))
            chances = np.maximum(allowed, sigmoid(yes + method.offsets - _FIRM))
        by_label = dict(zip(self._labels, chances.tolist(), strict=True))
        ranked = sorted(self._labels, key=lambda label: -by_label[label])
        return Classification(ranked[0], by_label, [x for x in ranked if by_label[x] >= 0.5])

    def _weigh(self, embedder: EmbeddingScorer) -> Method:
        marks, labels = embedder.marks, len(self._labels)
        single = marks.sum(1) == 1
        weight, offsets = _UNCALIBRATED_WEIGHT, np.zeros(labels)
        reason = "labelled by the embedder, sentence by sentence"
        if self._whole:
            # One choice between no and yes, for every pair of an example and a label.
            scores, truths = embedder.model.held_out_ridge.ravel(), marks.ravel().astype(np.intp)
            middle = scores.mean()
            found = fit([np.stack([np.zeros_like(scores), scores - middle], 1)], [1.0], truths)
            no, yes = found.offsets + np.log(np.bincount(truths, minlength=2) + 1)
            weight = max(found.weights[0], LEAST_WEIGHT)
            offsets += yes - no - weight * middle
            reason = "labelled by the embedder, as the examples combine the labels"
        elif single.sum() >= ENOUGH_EXAMPLES:
            found = fit([embedder.model.held_out[single]], [weight], marks[single].argmax(1))
            weight, offsets = max(found.weights[0], LEAST_WEIGHT), found.offsets
        return Method(embedder=round(float(weight), 3), offsets=rounded(offsets), reasons=[reason])

    def _prompts(self, inputs: InputProcessor) -> Encoder:
        """An example is shown with a label that it has, and with one that it lacks."""
        problem, shown = self._problem, []
        questions = {
            label: f'\n\nIs this message about "{words}"?'
            for label, words in zip(self._labels, problem.described, strict=True)
        }
        for turn, (prompt, labels) in enumerate(self._examples[:_SHOWN_EXAMPLES]):
            lacking = [label for label in self._labels if label not in labels]
            pair = [
                Example(prompt + questions[some[turn % len(some)]], (answer,))
                for some, answer in ((labels, "Yes"), (lacking, "No"))
                if some
            ]
            shown += pair[::-1] if turn % 2 else pair  # so that the answers do not just alternate
        yes_or_no = replace(problem, labels={"Yes": "", "No": ""}, examples=())
        self._asker = LanguageScorer(
            inputs, yes_or_no, shown, instruction=_INSTRUCTION, drops_examples=True
        )
        single = [each for each in self._examples if len(each.labels) == 1][: 2 * len(questions)]
        self._chooser = LanguageScorer(inputs, problem, single, drops_examples=True)
        return _PromptEncoder(
            self._asker, [*questions.values()], self._chooser, problem.surroundings
        )

    def _measure_bias(self) -> Rounds[Method]:
        """A blank has no label, so a model that says yes to one is biased by so much."""
        blanks = [self.encode(self._problem.frame(text)) for text in BLANKS]
        leans = np.mean((yield from together(map(self._ask, blanks))), axis=0)
        return Method(
            language_model=1.0,
            offsets=rounded(-np.maximum(leans, 0)),
            reasons=["labelled by the language model, by sentence and by asking about each label"],
        )

    def _ask(self, row: Encoded) -> Rounds[Floats]:
        """The log of the odds of a yes, for each label."""
        questions = row.prompts[: len(self._labels)]
        scores = np.array((yield from together(map(self._asker.score, questions))))
        return scores[:, 0] - scores[:, 1]
