"""Labels for prompts, from the model's probabilities at the tokens where the labels differ."""

import asyncio
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean, median_low
from typing import Any

from chairlift.config import BLOCK
from chairlift.engine.engine import Engine
from chairlift.engine.rounds import Rounds, await_one, generate, run_each, run_one, together
from chairlift.errors import ChairliftError, RequestError, blaming, brief
from chairlift.inputs.processor import InputProcessor
from chairlift.llm.label_tree import Edge, Evidence, LabelTree, Tokens, common_start
from chairlift.messages import GenerationRequest
from chairlift.request import MAX_IDS, SamplingParams, altered, listed
from chairlift.text.reasoning import Thinking, thinking_after

METHOD = 1  # goes up with any change to the prompt or the scores, which a job must not mix
MAX_LABELS = 1024
MAX_EXAMPLES = 4000  # each is two of a conversation's 8,192 messages

Labels = Iterable[str] | Mapping[str, str | None]  # a mapping gives their descriptions
Examples = Iterable[tuple[str, str]] | Mapping[str, str]  # prompts with their labels

_INSTRUCTION = (
    "You are a text classifier. Read the user's message and reply with the one label that fits it "
    "best.\n\nLabels:"
)
_VARIABLES = {"enable_thinking": False}
_BLANKS = ("N/A", "[MASK]", "...")
_JUMBLES = 4
_ALTERNATIVES = 512  # far more than a request may have: a way outside them costs another request
_NEGLIGIBLE = 0.02  # a share of the probability that is not worth another request


@dataclass(frozen=True)
class Classification:
    label: str
    probabilities: dict[str, float]  # by label, summing to 1


class Classifier:
    """Its methods give rounds of requests, and never wait. `calibrate` has to be run first.

    `frame` puts a text into the words that all prompts share, if there are any.
    """

    def __init__(
        self,
        inputs: InputProcessor,
        labels: Labels,
        examples: Examples | None = None,
        *,
        system: str | None = None,
        frame: Callable[[str], str] = str,
        lora: str | None = None,
    ) -> None:
        inputs.model.require("generate")
        self._inputs, self._frame, self._lora = inputs, frame, lora
        described = checked_labels(labels)
        self._labels, self._examples = [*described], _checked_examples(examples, described)
        self._spoken = spoken = _spoken(self._labels)
        listed = (
            f"- {spoken[name]}: {text}" if text else f"- {spoken[name]}"
            for name, text in described.items()
        )
        instruction = "\n".join([_INSTRUCTION, *listed])
        self._instruction = f"{system}\n\n{instruction}" if system else instruction
        self._tree = LabelTree(self._spellings())
        self._opening = self._before_answer()
        try:
            self._align()
            self._probes = [self.encode(frame(text)) for text in self._meaningless()]
        except RequestError as error:
            error.args = (f"with these labels and examples, {error}",)
            raise
        self._bias: dict[Edge, float] = {}

    def calibrate(self) -> Rounds[None]:
        """What the model says of texts that mean nothing is its bias. No row has a part in it."""
        found = yield from together(
            self._score_branches(each, every_fork=True) for each in self._probes
        )
        shares = [evidence.shares() for evidence in found]
        self._bias = {edge: fmean(probe[edge] for probe in shares) for edge in shares[0]}

    def encode(self, prompt: str) -> list[int]:
        if not isinstance(prompt, str) or not prompt.strip():
            raise RequestError(
                f"a prompt to label must be text, not {brief(prompt)}", param="prompt"
            )
        tokens = self._tokens(prompt) + self._opening
        self._inputs.request([*tokens, *self._tree.deepest], None)  # so that every fork has room
        return tokens

    def score(self, prompt: list[int]) -> Rounds[Classification]:
        evidence = yield from self._score_branches(prompt)
        shares = evidence.probabilities(self._bias)
        by_label = dict(zip(self._labels, shares.tolist(), strict=True))
        return Classification(self._labels[shares.argmax()], by_label)

    def conversation(self, prompt: str) -> list[dict[str, str]]:
        turns = [("system", self._instruction)]
        for text, label in self._examples:
            turns += ("user", text), ("assistant", self._spoken[label])
        return [{"role": role, "content": text} for role, text in [*turns, ("user", prompt)]]

    def _tokens(self, prompt: str) -> list[int]:
        return self._inputs.tokenize(self.conversation(prompt), _VARIABLES, lora=self._lora)

    def _score_branches(self, prompt: list[int], every_fork: bool = False) -> Rounds[Evidence]:
        """Asks until all that is unknown is negligible. Later rounds find the prompt cached."""
        evidence, before = Evidence(self._tree), set[tuple[Tokens, int | None]]()
        while True:
            shares = evidence.probabilities(self._bias)
            asked = [
                (path, way)
                for path, way, labels in evidence.unknown()
                if (path, way) not in before
                and (shares[labels].sum() > _NEGLIGIBLE or (every_fork and way is None))
            ]
            if not asked:
                return evidence
            before.update(asked)
            results = yield from generate([self._request(prompt, *each) for each in asked])
            for (path, _), result in zip(asked, results, strict=True):
                evidence.absorb(path, result)

    def _request(self, prompt: list[int], path: Tokens, way: int | None) -> GenerationRequest:
        """Scores one way, or else a fork and those that the model goes on to from there.

        The biases only steer. Logprobs are raw, and a step off the tree is merely wasted.
        """
        onward, last, steps = self._tree.onward(path) if way is None else ({way}, set(), 1)
        params = SamplingParams(
            max_tokens=steps,
            temperature=0,
            repetition_penalty=1,
            logit_bias=dict.fromkeys(sorted(onward | last)[:MAX_IDS], 100),
            stop_token_ids=sorted(last - onward),
            lora=self._lora,
        )
        return self._inputs.request([*prompt, *path], altered(params, logprobs=_ALTERNATIVES))

    def _spellings(self) -> list[Tokens]:
        owners: dict[Tokens, str] = {}
        for label, text in self._spoken.items():
            tokens = tuple(self._inputs.encode(text, add_special_tokens=False))
            if (other := owners.setdefault(tokens, label)) != label:
                raise RequestError(
                    f"the labels {brief(other)} and {brief(label)} are the same to this model",
                    param="labels",
                )
        return [*owners]

    def _before_answer(self) -> list[int]:
        """What a model has to write first, if its template leaves it reasoning or in a header."""
        template = self._inputs.model.template_for(self._lora)
        markers = template.dialect(_VARIABLES).markers
        text = template.render([{"role": "user", "content": "Hi"}], _VARIABLES)
        thinks = thinking_after(text, markers, able=False) is Thinking.YES
        opening = (markers.closing + markers.gap if thinks else markers.header) + markers.answer
        return self._inputs.encode(opening, add_special_tokens=False)

    def _align(self) -> None:
        """Only whole blocks are cached, so a rule above the instruction fills the last of them.

        Without it, every row would compute up to a block of the shared text again.
        """
        instruction, length, spare = self._instruction, 0, {}
        for _ in range(3):  # a dash is nearly always one token, and then the second try fits
            self._instruction = "-" + " -" * length + f"\n{instruction}"
            both = [self._tokens(self._frame(text)) for text in "A1"]
            spare[self._instruction] = over = len(common_start(both)) % BLOCK
            length = (length - over) % BLOCK
        self._instruction = min(spare, key=spare.__getitem__)

    def _meaningless(self) -> list[str]:
        """Jumbles of the examples' words have the subject of the rows, and none of the labels."""
        shared = set(self._frame(" ").split())
        texts = [[w for w in text.split() if w not in shared] for text, _ in self._examples]
        if not (words := [word for text in texts for word in text]):
            return [*_BLANKS]
        rng, length = random.Random(0), min(max(median_low(map(len, texts)), 1), 32)
        return [*_BLANKS, *(" ".join(rng.choices(words, k=length)) for _ in range(_JUMBLES))]


def classify(
    engine: Engine,
    inputs: InputProcessor,
    prompts: Iterable[str] | str,
    labels: Labels,
    examples: Examples | None,
) -> list[Classification]:
    classifier, encoded = _prepare(inputs, prompts, labels, examples)
    run_one(engine, classifier.calibrate())
    found = {}
    works = enumerate(map(classifier.score, encoded))
    for index, outcome in run_each(
        engine, works, window=engine.status(inputs.model.name).stats.slots
    ):
        if isinstance(outcome, ChairliftError):
            raise outcome
        found[index] = outcome
    return [found[index] for index in range(len(found))]


async def classify_async(
    engine: Engine,
    inputs: InputProcessor,
    prompts: Iterable[str] | str,
    labels: Labels,
    examples: Examples | None,
) -> list[Classification]:
    classifier, encoded = await asyncio.to_thread(_prepare, inputs, prompts, labels, examples)
    await await_one(engine, classifier.calibrate())
    found, slots = [], engine.status(inputs.model.name).stats.slots
    for first in range(0, len(encoded), slots):
        group = map(classifier.score, encoded[first : first + slots])
        found += await await_one(engine, together(group))
    return found


def _prepare(
    inputs: InputProcessor, prompts: Any, labels: Labels, examples: Examples | None
) -> tuple[Classifier, list[list[int]]]:
    """Every prompt is checked before any is run."""
    prompts, encoded = listed(prompts, "prompts"), []
    classifier = Classifier(inputs, labels, examples)
    for index, prompt in enumerate(prompts):
        with blaming("prompt", index):
            encoded.append(classifier.encode(prompt))
    return classifier, encoded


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
        described[label] = text
        if len(described) > MAX_LABELS:
            break
    if not 2 <= len(described) <= MAX_LABELS:
        raise RequestError(f"there must be from 2 to {MAX_LABELS:,} labels", param="labels")
    return described


def _checked_examples(examples: Any, labels: Iterable[str]) -> list[tuple[str, str]]:
    """The labels take turns, since a model leans towards a run of one at the end."""
    by_label: dict[str, list[tuple[str, str]]] = {label: [] for label in labels}
    if not isinstance(examples, Iterable):
        examples = () if examples is None else [examples]
    for count, pair in enumerate(examples.items() if isinstance(examples, Mapping) else examples):
        match pair:
            case [str(text), str(label)] if label in by_label:
                by_label[label].append((text, label))
            case _:
                raise RequestError(
                    f"an example is a pair of a text and one of the labels, not {brief(pair)}",
                    param="examples",
                )
        if count == MAX_EXAMPLES:
            raise RequestError(f"there are more than {MAX_EXAMPLES:,} examples", param="examples")
    return [pair for turn in zip_longest(*by_label.values()) for pair in turn if pair]


def _spoken(labels: list[str]) -> dict[str, str]:
    """As the model sees them: words suit it better than identifiers."""
    words = {label: " ".join(label.replace("_", " ").split()) or label for label in labels}
    return words if len(set(words.values())) == len(labels) else {label: label for label in labels}
