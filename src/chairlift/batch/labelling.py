"""Work that picks one of a list of labels."""

from functools import partial

from chairlift.batch.spec import JobSpec
from chairlift.batch.tasks import Answer, Answerer
from chairlift.batch.template import Template
from chairlift.engine.rounds import Rounds
from chairlift.inputs.processor import InputProcessor
from chairlift.llm.classify import Classifier
from chairlift.protocol.models import Models


class Labelling:
    columns = "answer", "confidence"
    rows_per_slot = 1  # so that a row's next round starts while its prompt is still cached

    def __init__(self, spec: JobSpec, template: Template) -> None:
        self._spec, self._template = spec, template

    def request(self, text: str, ordinal: int) -> str:
        return text

    def start(self, inputs: InputProcessor, models: Models) -> Rounds[Answerer]:
        spec = self._spec
        classifier = Classifier(
            inputs,
            spec.labels,
            spec.examples,
            system=spec.system,
            frame=self._template.fill_all,
            lora=spec.defaults.get("model"),
        )
        yield from classifier.calibrate()
        return Answerer(classifier.encode, partial(self._answer, classifier))

    def _answer(self, classifier: Classifier, prompt: list[int]) -> Rounds[Answer]:
        found = yield from classifier.score(prompt)
        cells = {"answer": found.label, "confidence": round(found.probabilities[found.label], 4)}
        return Answer(cells, prompt_tokens=len(prompt))
