"""What a model that does not generate makes of its hidden states: a vector, or a score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from chairlift.checkpoint.tensor import Tensor
from chairlift.checkpoint.views import computed
from chairlift.errors import ModelError
from chairlift.graph.builder import Builder
from chairlift.graph.ops import (
    Activate,
    Activation,
    Linear,
    Logits,
    Norm,
    Op,
    Pool,
    Pooling,
    Vector,
)
from chairlift.request import Task


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: Activation | None

    def __call__(self, x: Op) -> Op:
        if self.weight.shape[1:] != (x.width,):
            raise ModelError(f"a dense layer of {self.weight.shape} follows {x.width} values")
        x = Linear(x, self.weight, self.bias, "float32")
        return Activate(x, self.activation) if self.activation else x


def unit_length(x: Op) -> Op:
    return Norm(x, x.width, None, 1e-24) * x.width**-0.5


@dataclass(frozen=True, kw_only=True)
class Head:
    task: Task
    pooling: Pooling | None = None  # or else the usual one: an encoder's mean, a decoder's last
    skips_prompt: bool = False
    layers: tuple[Dense, ...] = ()
    normalises: bool = False
    answers: tuple[int, ...] = ()  # a decoder scores the logit of "yes", less that of any "no"
    raw_scores: bool = False  # whether its makers leave the sigmoid out

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pair_template: str | None = None  # with {query}, {document} and perhaps {instruction}
    lowercase: bool = False
    max_length: int | None = None

    def build(self, b: Builder, output: Op) -> Vector:
        """`output` is a decoder's logits, an encoder's states, or a cross-encoder's score."""
        if isinstance(output, Logits) and self.task == "rerank" and not self.pooling:
            x = self._decoder_score(replace(b, prefix=""), output)
        elif isinstance(output, Logits):
            x = Pool(output.x, self.pooling or "last", self.skips_prompt)
        elif output.width == 1:
            x = output
        else:
            x = Pool(output, self.pooling or "mean", self.skips_prompt)
        for layer in self.layers:
            x = layer(x)
        if self.task == "rerank" and x.width != 1:
            raise ModelError(f"a reranker gives one score, and this model gives {x.width}")
        return Vector(unit_length(x) if self.normalises else x)

    def _decoder_score(self, b: Builder, logits: Logits) -> Op:
        last = Pool(logits.x, "last")
        if not self.answers:
            return b.linear("score", last, 1, min_precision="float32")
        table = b.tensor("answers", 2, last.width) if "answers" in b else logits.table
        if not all(0 <= token < len(table) for token in self.answers):
            raise ModelError(f"the answers {self.answers} are not among the model's tokens")
        yes, *no = (table.part(token, 1) for token in self.answers)
        difference = computed(yes, lambda row: row - sum(other.read() for other in no))
        return Linear(last, difference, None, "float32") * logits.scale


def classifies(architectures: Sequence[str] | None) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in architectures or ())
