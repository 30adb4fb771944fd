"""What has been decided for a set of rows, and what a row gets."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from chairlift.engine.rounds import Rounds
from chairlift.labelling.embedding import Windows

# Goes up with any change to the prompts or the scores, which a job must not mix. In version 1 a
# language model was shown all the examples, and its scores were taken as they came.
VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Method:
    """A label's score is its offset, plus each model's score times that model's weight.

    It is plain data, which a job records, so that it resumes with the same.
    """

    embedder: float = 0.0
    language_model: float = 0.0
    offsets: list[float]
    shares: dict[str, float] = field(default_factory=dict)  # of the rows, as they are taken to be
    reasons: list[str] = field(default_factory=list)  # for a person


@dataclass(frozen=True)
class Classification:
    """What one text is labelled."""

    label: str  # the likeliest
    probabilities: dict[str, float]  # by label. They sum to 1, unless several labels may fit
    labels: list[str]  # all that fit, the likeliest first

    @property
    def confidence(self) -> float:
        """The probability of `label`."""
        return self.probabilities[self.label]

    def __repr__(self) -> str:
        if self.labels == [self.label]:
            return f"Classification(label={self.label!r}, confidence={self.confidence:.2f})"
        return f"Classification(labels={self.labels})"


@dataclass(frozen=True)
class Encoded:
    """A row as the models read it. A model that is not to be asked has nothing here."""

    texts: list[Windows]  # for the embedder
    prompts: list[list[int]]  # for the language model
    foreign: bool = False  # in a language that the embedder hardly knows

    @property
    def tokens(self) -> int:
        embedded = sum(len(window.tokens) for windows in self.texts for window in windows)
        return embedded + sum(map(len, self.prompts))


class Encoder(Protocol):
    """It can be pickled."""

    def __call__(self, prompt: str, /) -> Encoded: ...


class Labeller(Protocol):
    """Its methods give rounds of requests, and never wait. `start` has to be run first."""

    method: Method
    encode: Encoder

    def start(self, sample: list[str], begun: Method | None = None) -> Rounds[None]:
        """Chooses the method with the help of a `sample` of prompts, unless one has `begun`."""

    def label(self, row: Encoded) -> Rounds[Classification]: ...


def rounded(values: Iterable[float]) -> list[float]:
    """So that the last bits of a sum, which differ between machines, are no part of a method."""
    return [round(float(value), 3) + 0.0 for value in values]
