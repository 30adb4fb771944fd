"""`classify`, from a caller's arguments to rounds of requests."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from chairlift.engine.rounds import Rounds
from chairlift.errors import RequestError, blaming, brief
from chairlift.inputs.processor import InputProcessor
from chairlift.labelling.labeller import labeller_for
from chairlift.labelling.method import Classification
from chairlift.labelling.problem import (
    MAX_EXAMPLES,
    Example,
    Problem,
    Surroundings,
    checked_labels,
    checked_priors,
    checked_prompt,
)
from chairlift.labelling.sample import sample_of, sampled_positions
from chairlift.request import listed

log = logging.getLogger("chairlift")


class Frame(Protocol):
    """A table, as in pandas or Polars."""

    @property
    def columns(self) -> Any: ...

    def __getitem__(self, column: Any, /) -> Any: ...


class Shares(Protocol):
    """A mapping, or what pandas' `value_counts` gives."""

    def items(self) -> Iterable[tuple[Any, float]]: ...


Labels = Iterable[str] | Mapping[str, str | None]  # a mapping gives their descriptions
Examples = Iterable[tuple[str, str | Iterable[str]]] | Mapping[str, str | Iterable[str]] | Frame
Priors = Shares | Literal["equal"]
ModelsFor = Callable[[Problem, Sequence[str]], Sequence[InputProcessor]]  # given a sample


class Call(NamedTuple):
    """The arguments of `classify`, as they came."""

    prompts: Any
    labels: Any
    examples: Any
    priors: Any
    multi_label: bool

    def start(self, models_for: ModelsFor) -> Rounds[list[Rounds[Classification]]]:
        """Gives the work for each prompt. Every prompt is checked before any of that is run."""
        prompts, problem = list(listed(self.prompts, "prompts")), self._problem()
        for index, prompt in enumerate(prompts):
            with blaming("prompt", index):
                checked_prompt(prompt)
        if not prompts:
            return []
        sample = sample_of(prompts[index] for index in sampled_positions(len(prompts)))
        problem = replace(problem, shared=Surroundings.shared_by(sample))
        labeller = labeller_for(problem, models_for(problem, sample))
        yield from labeller.start(sample)
        log.info("%s", "\n".join(labeller.method.reasons))
        works = []
        for index, prompt in enumerate(prompts):
            with blaming("prompt", index):
                works.append(labeller.label(labeller.encode(prompt)))
        return works

    def _problem(self) -> Problem:
        examples = _examples(self.examples, self.multi_label)
        found = dict.fromkeys(label for example in examples for label in example.labels)
        if self.labels is None and not examples:
            raise RequestError("classify needs labels, or examples that have them", param="labels")
        labels = checked_labels(found if self.labels is None else self.labels)
        for label in found:
            if label not in labels:
                raise RequestError(
                    f"an example has {brief(label)}, which is not one of the labels",
                    param="examples",
                )
        if self.priors is not None and self.multi_label:
            raise RequestError("priors are for one label a row, not multi_label", param="priors")
        priors = None if self.priors is None else checked_priors(self.priors, labels)
        return Problem(
            labels=labels, examples=examples, priors=priors, multi_label=self.multi_label
        )


def _examples(given: Any, multi_label: bool) -> list[Example]:
    if hasattr(given, "columns"):
        given = _pairs_in(given)
    elif isinstance(given, Mapping):
        given = given.items()
    elif not isinstance(given, Iterable):
        given = () if given is None else [given]
    examples = []
    for index, pair in enumerate(given):
        if index == MAX_EXAMPLES:
            raise RequestError(f"there are more than {MAX_EXAMPLES:,} examples", param="examples")
        if not (example := _example(pair, multi_label)):
            labels = "its labels" if multi_label else "one of the labels"
            raise RequestError(
                f"example {index} must be a pair of a text and {labels}, not {brief(pair)}",
                param="examples",
            )
        examples.append(example)
    return examples


def _example(pair: Any, multi_label: bool) -> Example | None:
    """A table's labels are often whole numbers or booleans, which are taken as their text."""
    match pair.tolist() if isinstance(pair, np.ndarray) else pair:
        case [str(text), given] if text.strip():
            labels = _several(given) if multi_label else [given]
            if all(isinstance(label, str | Integral | np.bool_) for label in labels):
                return Example(text, tuple(sorted(set(map(str, labels)))))
    return None


def _several(cell: Any) -> list[Any]:
    """From a list, or as a table that was read from a file has them."""
    if isinstance(cell, str):
        return [*filter(None, map(str.strip, cell.split(";")))]
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return []
    return list(cell) if isinstance(cell, Iterable) else [cell]


def _pairs_in(frame: Frame) -> Iterable[tuple[Any, Any]]:
    names = {str(name).casefold(): name for name in frame.columns}
    others = [name for key, name in names.items() if key != "label"]
    if "label" not in names or ("text" not in names and len(others) != 1):
        raise RequestError(
            "a table of examples needs the column label, and either text or just one other, "
            f"but has {brief(', '.join(map(str, frame.columns)))}",
            param="examples",
        )
    return zip(frame[names.get("text", others[0])], frame[names["label"]], strict=True)
