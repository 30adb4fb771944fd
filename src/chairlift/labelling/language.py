"""Scores for labels, from a language model's probabilities at the tokens where they differ."""

import random
from collections.abc import Sequence
from statistics import fmean, median_low

import numpy as np

from chairlift.config import BLOCK
from chairlift.engine.rounds import Rounds, generate, together
from chairlift.errors import ContextError, RequestError, brief
from chairlift.inputs.processor import InputProcessor
from chairlift.labelling.calibration import Floats, softmax
from chairlift.labelling.label_tree import Edge, Evidence, LabelTree, Tokens, common_start
from chairlift.labelling.problem import Example, Problem
from chairlift.messages import GenerationRequest
from chairlift.request import MAX_IDS, SamplingParams, altered
from chairlift.text.reasoning import Thinking, thinking_after

BLANKS = ("N/A", "[MASK]", "...")

_INSTRUCTION = (
    "You are a text classifier. Read the user's message and reply with the one label that fits it "
    "best.\n\nLabels:"
)
_VARIABLES = {"enable_thinking": False}
_JUMBLES = 4
_ALTERNATIVES = 512  # far more than a request may have: a way outside them costs another request
_NEGLIGIBLE = 0.02  # a share of the probability that is not worth another request
_EXAMPLES_SHARE = 0.75  # of the context. The rest is for a row


class LanguageScorer:
    """It can be pickled. Until `calibrate` has been run, its scores have the model's bias."""

    def __init__(
        self,
        inputs: InputProcessor,
        problem: Problem,
        examples: Sequence[Example],
        *,
        instruction: str | None = None,
        drops_examples: bool = False,
    ) -> None:
        """The model is shown the `examples`, or if it `drops_examples`, the first that fit."""
        inputs.model.require("generate")
        self._inputs, self._frame, self._lora = inputs, problem.frame, problem.lora
        self._spoken = problem.spoken
        self._examples = [(prompt, labels[0]) for prompt, labels in examples]
        listed = "\n- ".join([_INSTRUCTION, *problem.described])
        self._instruction = "\n\n".join(filter(None, [problem.system, instruction or listed]))
        self._tree = LabelTree(self._spellings())
        self._opening = self._before_answer()
        while drops_examples and self._examples and not self._leaves_room():
            del self._examples[len(self._examples) * 3 // 4 :]
        self.shown = len(self._examples)
        try:
            self._align()
            self._probes = [self.encode(self._frame(text)) for text in self._meaningless()]
        except RequestError as error:
            error.args = (f"with these labels and examples, {error}",)
            raise
        self._bias: dict[Edge, float] = {}

    def calibrate(self) -> Rounds[None]:
        """What the model says of texts that mean nothing is its bias. No row has a part in it."""
        if self._bias:
            return
        found = yield from together(
            self._score_branches(each, every_fork=True) for each in self._probes
        )
        shares = [evidence.shares() for evidence in found]
        self._bias = {edge: fmean(probe[edge] for probe in shares) for edge in shares[0]}

    def encode(self, prompt: str) -> list[int]:
        tokens = self._tokens(prompt) + self._opening
        self._inputs.request([*tokens, *self._tree.deepest], None)  # so that every fork has room
        return tokens

    def score(
        self, prompt: list[int], known: Floats | None = None, weight: float = 1.0
    ) -> Rounds[Floats]:
        """The model's scores times `weight`, added to those that are `known` from an embedder.

        It is then asked only about labels that those leave in doubt, and so perhaps not at all.
        """
        evidence = yield from self._score_branches(prompt, known, weight)
        return self._combined(evidence, known, weight)

    def conversation(self, prompt: str) -> list[dict[str, str]]:
        turns = [("system", self._instruction)]
        for text, label in self._examples:
            turns += ("user", text), ("assistant", self._spoken[label])
        return [{"role": role, "content": text} for role, text in [*turns, ("user", prompt)]]

    def _tokens(self, prompt: str) -> list[int]:
        return self._inputs.tokenize(self.conversation(prompt), _VARIABLES, lora=self._lora)

    def _leaves_room(self) -> bool:
        try:
            return len(self._tokens("A")) <= _EXAMPLES_SHARE * self._inputs.model.max_model_len
        except ContextError:
            return False

    def _combined(self, evidence: Evidence, known: Floats | None, weight: float) -> Floats:
        scores = weight * evidence.scores(self._bias)
        return scores if known is None else scores + known

    def _score_branches(
        self,
        prompt: list[int],
        known: Floats | None = None,
        weight: float = 1.0,
        every_fork: bool = False,
    ) -> Rounds[Evidence]:
        """Asks until all that is unknown is negligible. Later rounds find the prompt cached."""
        evidence, before = Evidence(self._tree), set[tuple[Tokens, int | None]]()
        while True:
            shares, asked = softmax(self._combined(evidence, known, weight)), []
            for path, way, labels in evidence.unknown():
                at_stake = shares[labels].sum()
                if known is not None and way is None:
                    at_stake -= np.max(shares[labels])  # a fork with one contender is settled
                wanted = at_stake > _NEGLIGIBLE or (every_fork and way is None)
                if wanted and (path, way) not in before:
                    asked.append((path, way))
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
            return [*BLANKS]
        rng, length = random.Random(0), min(max(median_low(map(len, texts)), 1), 32)
        return [*BLANKS, *(" ".join(rng.choices(words, k=length)) for _ in range(_JUMBLES))]
