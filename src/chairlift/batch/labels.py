"""The labels and examples of a job, from its flags and the files that they name."""

import csv
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import islice
from typing import NamedTuple
from unicodedata import normalize

from chairlift.batch.reading import Reader
from chairlift.batch.template import Template
from chairlift.errors import OptionError, brief
from chairlift.files.json import parse_json
from chairlift.files.readers import check_unambiguous, open_table
from chairlift.files.source import Source
from chairlift.files.table import Reading, Row, columns_like, is_fence, plain
from chairlift.files.text import TextFile, flaw
from chairlift.files.values import as_text
from chairlift.labelling.problem import (
    MAX_EXAMPLES,
    MAX_LABELS,
    Example,
    Problem,
    checked_labels,
    checked_priors,
)

# Not 1,000, whose comma may be either mark.
_NUMBER = re.compile(r"[+-]?(\d+|\d*(\.\d+|,\d\d?))(e[+-]?\d\d?)?")
_BETWEEN_LABELS = re.compile(r"[,;|\n]")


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

    def labels_in(self, row: Row, column: str, several: bool) -> list[str] | None:
        """None if the cell has anything but labels."""
        if label := self.label_in(row, column):
            return [label]
        found = [self.label(name) for name in _names_in(row.text(column))]
        if not several or None in found:
            return None
        return [*dict.fromkeys(filter(None, found))]


class LabelFlags(NamedTuple):
    labels: str | None = None  # a list with commas, or a file
    examples: str | None = None  # a file
    describe: Sequence[Sequence[str]] | None = None  # labels with their descriptions
    priors: str | None = None
    multi_label: bool = False

    def read(self, template: Template, reader: Reader) -> Problem | None:
        if self.labels is None and self.examples is None:
            return None
        labels = {} if self.labels is None else checked_labels(_labels(self.labels, reader))
        examples = []
        if self.examples is not None:
            examples = _examples(self.examples, template, labels, reader, self.multi_label)
            found = dict.fromkeys(label for example in examples for label in example.labels)
            labels = labels or checked_labels(found)
        for name, text in self.describe or ():
            if not (label := Spellings(labels).label(name)):
                raise OptionError(f"--describe has {brief(name)}, which is not one of the labels")
            labels[label] = text
        return Problem(
            labels=labels,
            examples=examples,
            priors=None if self.priors is None else _priors(self.priors, labels),
            multi_label=self.multi_label,
            frame=template.fill_all,
        )


def _labels(given: str, reader: Reader) -> dict[str, str]:
    if os.path.lexists(given):  # unlike Path.exists, it takes a text of any length
        with Source(given) as source:
            pairs = [*islice(_listed(source, reader.of_companion(source)), MAX_LABELS + 1)]
    elif "," in given:
        pairs = [(name, "") for name in _items(given)]
    else:
        raise OptionError(f"--labels needs a list such as yes,no, or a file, not {brief(given)}")
    labels: dict[str, str] = {}
    for name, description in pairs:
        if name in labels:
            raise OptionError(f"--labels has {brief(name)} twice")
        labels |= {name: description} if name else {}
    return labels


def _items(text: str) -> list[str]:
    items = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])
    return [item.strip() for item in items]


def _priors(given: str, labels: Collection[str]) -> list[float]:
    if given == "equal":
        return checked_priors(given, labels)
    items, spellings, shares = _items(given), Spellings(labels), {}
    if "=" not in given and len(items) == len(labels):
        items = [f"{label}={share}" for label, share in zip(labels, items, strict=True)]
    for item in items:
        name, equals, share = item.rpartition("=")
        if not equals or not _NUMBER.fullmatch(share := share.strip().removesuffix("%")):
            raise OptionError(
                f"--priors has {brief(item)}: write shares such as a=85,b=15, or just the "
                f"{len(labels)} numbers in the labels' order, or equal"
            )
        if (label := spellings.label(name.strip()) or name) in shares:
            raise OptionError(f"--priors has {brief(label)} twice")
        shares[label] = float(share.replace(",", "."))
    return checked_priors(shares, labels)


def _examples(
    path: str, template: Template, labels: Collection[str], reader: Reader, several: bool
) -> list[Example]:
    """Unlike a bad row of the input, a bad example would touch every answer."""
    examples: list[Example] = []
    spellings = Spellings(labels)
    numbers: dict[object, str] = {}  # with no --labels, 1 and 1.0 are still one label

    def first_spelling(label: str) -> str:
        value = None if reader.former else _loosely(label)
        is_whole = isinstance(value, Decimal) and value == int(value)
        return numbers.setdefault(value, label) if is_whole else label

    with Source(path) as source:
        rows = _rows(source, [*template.columns, "label"], reader.of_companion(source))
        for row in rows:
            if len(examples) == MAX_EXAMPLES:
                raise OptionError(f"{source.name} has more than {MAX_EXAMPLES:,} examples")
            with _at(source, row.line):
                text, given = template.fill(row), row.text("label") if several else _label(row)
                found: list[str] | None
                if not labels:
                    found = [*map(first_spelling, _names_in(given) if several else [given])]
                elif (found := spellings.labels_in(row, "label", several)) is None:
                    raise ValueError(f"its label {brief(given)} is not one of --labels")
            examples.append(Example(text, tuple(sorted(set(found)))))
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


def _names_in(cell: str) -> list[str]:
    """Of several labels: a list as JSON or Python writes it, or names between marks."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError):
            return [as_text(item).strip() for item in parse_json(cell)]
        cell = re.sub(r"'\s*,?\s*'", ",", cell[1:-1].strip()).strip("'")
    return [*filter(None, map(str.strip, _BETWEEN_LABELS.split(cell)))]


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
