"""Work that picks one of a list of labels, and the files that give labels and examples."""

import csv
import os
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from unicodedata import normalize

from chairlift.batch.recipe import Recipe
from chairlift.batch.tasks import Answer, Answerer
from chairlift.batch.template import Template, cell
from chairlift.engine.classify import MAX_EXAMPLES, MAX_LABELS, Classifier
from chairlift.engine.intake import Intake
from chairlift.engine.rounds import Rounds
from chairlift.errors import OptionError, brief
from chairlift.files.readers import open_table
from chairlift.files.source import Source
from chairlift.files.table import Row, plain
from chairlift.files.text import TextFile, flaw
from chairlift.protocol.api import Api


class Labelling:
    columns = "answer", "confidence"
    rows_per_slot = 1  # so that a row's next round starts while its prompt is still cached

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def request(self, text: str, ordinal: int) -> str:
        return text

    def start(self, intake: Intake, api: Api) -> Rounds[Answerer]:
        recipe = self._recipe
        classifier = Classifier(
            intake,
            recipe.labels,
            recipe.examples,
            system=recipe.system,
            frame=Template(recipe.prompt or "").fill_all,
            lora=recipe.defaults.get("model"),
        )
        yield from classifier.calibrate()
        return partial(self._answer, classifier)

    def _answer(self, classifier: Classifier, text: str) -> Rounds[Answer]:
        prompt = classifier.encode(text)
        found = yield from classifier.score(prompt)
        cells = {"answer": found.label, "confidence": round(found.probabilities[found.label], 4)}
        return Answer(cells, prompt_tokens=len(prompt))


class Spellings:
    """Knows a label in another case, or with spaces for underscores, if only one fits."""

    def __init__(self, labels: Collection[str]) -> None:
        self._exact = set(labels)
        self._loose: dict[str, list[str]] = {}
        for label in labels:
            self._loose.setdefault(_loosely(label), []).append(label)

    def label(self, text: str) -> str | None:
        if text in self._exact:
            return text
        fitting = self._loose.get(_loosely(text), [])
        return fitting[0] if len(fitting) == 1 else None


def read_labels(given: str) -> dict[str, str]:
    """A list with commas, or else a file: a label a line, or a table with descriptions."""
    if os.path.lexists(given):  # unlike Path.exists, it takes a text of any length
        with Source(given) as source:
            pairs = [*islice(_listed(source), MAX_LABELS + 1)]
    elif "," in given:
        names = next(csv.reader([given.replace("\n", " ")], skipinitialspace=True))
        pairs = [(name.strip(), "") for name in names]
    else:
        raise OptionError(f"--labels needs a list such as yes,no, or a file, not {brief(given)}")
    labels: dict[str, str] = {}
    for name, description in pairs:
        if name in labels:
            raise OptionError(f"--labels has {brief(name)} twice")
        labels |= {name: description} if name else {}
    return labels


def read_examples(path: str, template: Template, labels: Collection[str]) -> list[tuple[str, str]]:
    """Unlike a bad row of the input, a bad example would touch every answer."""
    examples, spellings = [], Spellings(labels)
    with Source(path) as source:
        for row in islice(_rows(source, [*template.columns, "label"]), MAX_EXAMPLES + 1):
            try:
                text, given = template.fill(row.values), cell(row.values, "label")
                if not (label := spellings.label(given) if labels else given):
                    raise ValueError(f"its label {brief(given)} is not one of --labels")
            except ValueError as error:
                raise OptionError(f"{source.name}, line {row.line}: {error}") from None
            examples.append((text, label))
    if not examples:
        raise OptionError(f"{source.name} has no rows")
    return examples


def _listed(source: Source) -> Iterator[tuple[str, str]]:
    if source.name.lower().endswith(".txt"):
        for number, line in enumerate(TextFile(source).lines(), 1):
            if problem := flaw(line):
                raise OptionError(f"{source.name}, line {number}: {problem}")
            yield from [(line.strip(), "")] if line.strip() else []
        return
    for row in _rows(source, ["label"]):
        values = {"label": "", "description": ""} | {plain(k): v for k, v in row.values.items()}
        if not (label := cell(values, "label")):
            raise OptionError(f"{source.name}, line {row.line}: it has no label")
        yield label, cell(values, "description")


def _rows(source: Source, columns: Sequence[str]) -> Iterator[Row]:
    wanted = f"a column for each of {', '.join(columns)}"
    for row in open_table(source, set(map(plain, columns)).issubset, wanted).rows:
        if row.problem:
            raise OptionError(f"{source.name}, line {row.line}: {row.problem}")
        yield row


def _loosely(label: str) -> str:
    return " ".join(normalize("NFKC", label).casefold().replace("_", " ").split()).removesuffix(".")
