"""Work that picks from a list of labels."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from chairlift.batch.fields import PREFIX
from chairlift.batch.tasks import METHOD, Answer, Answerer
from chairlift.engine.rounds import Rounds
from chairlift.inputs.processor import InputProcessor
from chairlift.labelling.labeller import labeller_for
from chairlift.labelling.method import Encoded, Labeller, Method
from chairlift.labelling.problem import Problem
from chairlift.protocol.models import Models
from chairlift.protocol.schemas import Object


class Labelling:
    rows_per_slot = 1  # so that a row's next round starts while its prompt is still cached

    def __init__(
        self, problem: Problem, sample: list[str], version: int, recorded: Object | None
    ) -> None:
        """A job that resumes has `recorded` its method, unless that was of version 1."""
        self._problem, self._sample, self._version = problem, sample, version
        self._begun = Method(**recorded) if recorded else None
        if version == 1:
            self._begun = Method(language_model=1.0, offsets=[0.0] * len(problem.labels))

    @property
    def columns(self) -> Sequence[str]:
        if self._problem.multi_label:
            return "answer", *(PREFIX + label for label in self._problem.labels)
        return "answer", "confidence"

    def request(self, text: str, ordinal: int) -> str:
        return text

    def start(self, loaded: Sequence[InputProcessor], models: Models) -> Rounds[Answerer]:
        labeller = labeller_for(self._problem, loaded, self._version)
        yield from labeller.start(self._sample, self._begun)
        return Answerer(
            labeller.encode,
            partial(self._answer, labeller),
            shown=partial(_shown, loaded),
            decided={} if self._version == 1 else {METHOD: asdict(labeller.method)},
        )

    def _answer(self, labeller: Labeller, row: Encoded) -> Rounds[Answer]:
        found = yield from labeller.label(row)
        cells: Object = {"answer": found.label, "confidence": round(found.confidence, 4)}
        if self._problem.multi_label:
            chances = {PREFIX + label: round(p, 4) for label, p in found.probabilities.items()}
            cells = {"answer": found.labels, **chances}
        return Answer(cells, prompt_tokens=row.tokens)


def _shown(loaded: Sequence[InputProcessor], row: Encoded) -> str:
    """A language model is the first of those loaded, and an embedder the last."""
    if row.prompts:
        return loaded[0].detokenize(row.prompts[0])
    return "\n".join(loaded[-1].detokenize(each.tokens) for text in row.texts for each in text)
