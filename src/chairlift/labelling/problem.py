"""What a caller says of the labels, checked."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from numbers import Real
from os.path import commonprefix
from typing import Any, NamedTuple

from chairlift.errors import RequestError, brief
from chairlift.request import listed

MAX_LABELS = 1024
MAX_EXAMPLES = 100_000

_MARK = "\0"  # stands for a row's cells
_ENOUGH_TO_COMPARE = 4  # prompts. Fewer may well begin alike by chance


class Example(NamedTuple):
    prompt: str
    labels: tuple[str, ...]  # exactly one, unless the problem is multi-label


class Surroundings(NamedTuple):
    """The words that all prompts have before their first cell, and after their last."""

    before: str
    after: str

    def remove(self, prompt: str) -> str:
        """An embedder reads only the rest, or all its vectors would be alike."""
        return prompt.removeprefix(self.before).removesuffix(self.after).strip() or prompt

    def add(self, text: str) -> str:
        return self.before + text + self.after

    @classmethod
    def shared_by(cls, prompts: Sequence[str]) -> "Surroundings":
        """Their common start up to the end of a sentence or a colon, and their last lines."""
        if len(set(prompts)) < _ENOUGH_TO_COMPARE:
            return cls("", "")
        before = re.match(r"(.*[:?.]\s+)?", commonprefix(prompts), re.DOTALL)  # noqa: RUF071
        ending = commonprefix([prompt[::-1] for prompt in prompts])[::-1]  # noqa: RUF071
        return cls(before[0] if before else "", "".join(ending.partition("\n")[1:]))


@dataclass(frozen=True, kw_only=True)
class Problem:
    labels: Mapping[str, str]  # with their descriptions, which may be empty
    examples: Sequence[Example] = ()
    priors: Sequence[float] | None = None  # each label's share of the rows
    multi_label: bool = False
    system: str | None = None
    frame: Callable[[str], str] = str  # puts a text into the words that all prompts share
    shared: Surroundings | None = None  # those words, if the prompts came with no frame
    lora: str | None = None

    @cached_property
    def spoken(self) -> dict[str, str]:
        """The labels as a model sees them: words suit it better than identifiers."""
        words = {name: " ".join(name.replace("_", " ").split()) or name for name in self.labels}
        if len(set(words.values())) < len(words):
            return {name: name for name in self.labels}
        return words

    @cached_property
    def described(self) -> list[str]:
        """Each label in words, with its description."""
        return [
            f"{self.spoken[name]}: {text}" if text else self.spoken[name]
            for name, text in self.labels.items()
        ]

    @cached_property
    def surroundings(self) -> Surroundings:
        parts = self.frame(_MARK).split(_MARK)
        return self.shared or Surroundings(parts[0], parts[-1])

    @property
    def instructs(self) -> bool:
        """Whether the caller says how to label, which only a language model can follow."""
        return bool(self.system) or "?" in "".join(self.surroundings)

    @cached_property
    def lacking(self) -> list[str]:
        """The labels that have no example, if others have some."""
        shown = {label for example in self.examples for label in example.labels}
        return [label for label in self.labels if shown and label not in shown]

    def in_turns(self, repeats: bool = False) -> list[Example]:
        """The examples with their labels taking turns, so that the first few have them all.

        A language model also leans towards a run of one label at the end. An example that is
        repeated would vouch for itself when it is held out.
        """
        groups: dict[tuple[str, ...], list[Example]] = {(name,): [] for name in self.labels}
        for example in self.examples if repeats else dict.fromkeys(self.examples):
            groups.setdefault(example.labels, []).append(example)
        return [each for turn in zip_longest(*groups.values()) for each in turn if each]


def checked_prompt(prompt: Any) -> str:
    if not isinstance(prompt, str) or not prompt.strip():
        raise RequestError(f"a prompt to label must be text, not {brief(prompt)}", param="prompt")
    return prompt


def checked_labels(labels: Any) -> dict[str, str]:
    """Each with its description, which may be empty."""
    if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        raise RequestError(f"labels must be a list of texts, not {brief(labels)}", param="labels")
    described: dict[str, str] = {}
    for label in labels if isinstance(labels, Mapping) else listed(labels, "labels"):
        text = (labels[label] or "") if isinstance(labels, Mapping) else ""
        if not isinstance(label, str) or not label.strip() or not isinstance(text, str):
            wrong = brief(label if isinstance(text, str) else text)
            raise RequestError(f"labels and descriptions must be text, not {wrong}", param="labels")
        if label in described:
            raise RequestError(f"the label {brief(label)} is given twice", param="labels")
        described[str(label)] = text  # NumPy's strings become plain ones
        if len(described) > MAX_LABELS:
            break
    if not 2 <= len(described) <= MAX_LABELS:
        raise RequestError(f"there must be from 2 to {MAX_LABELS:,} labels", param="labels")
    return described


def checked_priors(priors: Any, labels: Collection[str]) -> list[float]:
    """Shares that sum to 1, from `equal`, or from a share or a count for each label."""
    if isinstance(priors, str) and priors == "equal":
        priors = dict.fromkeys(labels, 1)
    if not hasattr(priors, "items"):  # which a pandas Series has too
        raise RequestError(
            f"priors must be 'equal', or a share for each label, not {brief(priors)}",
            param="priors",
        )
    given = {str(label): share for label, share in priors.items()}
    for label, share in given.items():
        if label not in labels:
            raise RequestError(f"priors has {brief(label)}, which is no label", param="priors")
        if not isinstance(share, Real) or not 0 < float(share) < math.inf:
            raise RequestError(
                f"the prior of {brief(label)} must be a number above 0, not {brief(share)}",
                param="priors",
            )
    for label in labels:
        if label not in given:
            raise RequestError(f"priors has no share for {brief(label)}", param="priors")
    total = math.fsum(given.values())
    return [float(given[label]) / total for label in labels]
