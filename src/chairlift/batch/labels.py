"""The labels and examples of a job, from its flags and the files that they name."""

import csv
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice
from typing import NamedTuple
from unicodedata import normalize

from chairlift.batch.reading import Reader
from chairlift.batch.template import Template
from chairlift.errors import OptionError, brief
from chairlift.files.readers import check_unambiguous, open_table
from chairlift.files.source import Source
from chairlift.files.table import Reading, Row, columns_like, is_fence, plain
from chairlift.files.text import TextFile, flaw
from chairlift.files.values import as_text
from chairlift.llm.classify import MAX_EXAMPLES, MAX_LABELS, checked_labels

# Not 1,000, whose comma may be either mark.
_NUMBER = re.compile(r"[+-]?(\d+|\d*(\.\d+|,\d\d?))(e[+-]?\d\d?)?")


class Spellings:
    """Knows a label in another case, with spaces for underscores, or as the same number."""

    def __init__(self, labels: Collection[str]) -> None:
        self._exact = set(labels)
        self._loose: dict[str | Decimal, list[str]] = {}
        for label in labels:
            self._loose.setdefault(_loosely(label), []).append(label)

    def label(self, text: str) -> str | None:
        """None unless exactly one fits."""
        if text in self._exact:
            return text
        fitting = self._loose.get(_loosely(text), [])
        return fitting[0] if len(fitting) == 1 else None

    def label_in(self, row: Row, column: str) -> str | None:
        """By what the cell shows, or else by the number that it holds."""
        if label := self.label(row.text(column)):
            return label
        return self.label(as_text(row.values[columns_like(column, row.values)[0]]))


class LabelFlags(NamedTuple):
    labels: str | None = None  # a list with commas, or a file
    examples: str | None = None  # a file
    describe: Sequence[Sequence[str]] | None = None  # labels with their descriptions

    def read(
        self, template: Template, reader: Reader
    ) -> tuple[dict[str, str], list[tuple[str, str]]]:
        """The labels with their descriptions, and the examples' prompts with their labels."""
        labels = {} if self.labels is None else checked_labels(_labels(self.labels, reader))
        examples = []
        if self.examples is not None:
            examples = _examples(self.examples, template, labels, reader)
            labels = labels or checked_labels(dict.fromkeys(label for _, label in examples))
        for name, text in self.describe or ():
            if not (label := Spellings(labels).label(name)):
                raise OptionError(f"--describe has {brief(name)}, which is not one of the labels")
            labels[label] = text
        return labels, examples


def _labels(given: str, reader: Reader) -> dict[str, str]:
    if os.path.lexists(given):  # unlike Path.exists, it takes a text of any length
        with Source(given) as source:
            pairs = [*islice(_listed(source, reader.of_companion(source)), MAX_LABELS + 1)]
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


def _examples(
    path: str, template: Template, labels: Collection[str], reader: Reader
) -> list[tuple[str, str]]:
    """Unlike a bad row of the input, a bad example would touch every answer."""
    examples, spellings = [], Spellings(labels)
    numbers: dict[Decimal, str] = {}  # with no --labels, 1 and 1.0 are still one label
    with Source(path) as source:
        rows = _rows(source, [*template.columns, "label"], reader.of_companion(source))
        for row in islice(rows, MAX_EXAMPLES + 1):
            with _at(source, row.line):
                text, given = template.fill(row), _label(row)
                if not (label := spellings.label_in(row, "label") if labels else given):
                    raise ValueError(f"its label {brief(given)} is not one of --labels")
            value = None if labels or reader.former else _loosely(label)
            if isinstance(value, Decimal) and value == int(value):
                label = numbers.setdefault(value, label)
            examples.append((text, label))
    if not examples:
        raise OptionError(f"{source.name} has no rows")
    return examples


def _listed(source: Source, reading: Reading) -> Iterator[tuple[str, str]]:
    if source.name.lower().endswith(".txt"):
        for number, line in enumerate(TextFile(source, reading.encoding).lines(), 1):
            if problem := flaw(line):
                raise OptionError(f"{source.name}, line {number}: {problem}")
            if (label := line.strip()) and (reading.former or not is_fence(label)):
                yield label, ""
        return
    for row in _rows(source, ["label"], reading):
        with _at(source, row.line):
            is_described = columns_like("description", row.values)
            pair = _label(row), row.text("description") if is_described else ""
        yield pair


def _label(row: Row) -> str:
    if not (label := row.text("label")):
        raise ValueError("it has no label")
    return label


def _rows(source: Source, columns: Sequence[str], reading: Reading) -> Iterable[Row]:
    wanted = f"a column for each of {', '.join(columns)}"
    rows = open_table(source, set(map(plain, columns)).issubset, wanted, reading).rows
    check_unambiguous(source.name, rows, columns)
    for row in rows:
        if row.problem:
            raise OptionError(f"{source.name}, line {row.line}: {row.problem}")
        yield row


@contextmanager
def _at(source: Source, line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise OptionError(f"{source.name}, line {line}: {error}") from None


def _loosely(label: str) -> str | Decimal:
    text = " ".join(normalize("NFKC", label).casefold().replace("_", " ").split()).removesuffix(".")
    number = text.replace("\N{MINUS SIGN}", "-")
    return Decimal(number.replace(",", ".")) if _NUMBER.fullmatch(number) else text
