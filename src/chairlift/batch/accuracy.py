"""How a job's labels compare with a column of true ones."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from chairlift.batch.labels import Spellings
from chairlift.batch.layouts import Written
from chairlift.files.table import Row
from chairlift.protocol.schemas import Object

_LEVELS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_SHOWN_CONFUSIONS = 10


@dataclass(frozen=True)
class Accuracy:
    rows: int  # with a true label and an answer
    right: int
    foreign: int  # left out, since their true label is not one of the job's
    first_foreign: str | None
    confusions: list[Object]  # the commonest first
    by_confidence: list[Object]  # of the rows at or above each level


def accuracy(done: Iterable[tuple[Row, Written]], column: str, labels: Collection[str]) -> Accuracy:
    spellings, foreign, first_foreign = Spellings(labels), 0, None
    confusions: Counter[tuple[str, str]] = Counter()
    rows, right = [0] * len(_LEVELS), [0] * len(_LEVELS)
    for row, (_, failed, cells) in done:
        given = ""
        with suppress(ValueError):  # a row of JSON lines may lack the column
            given = row.text(column)
        if failed or not given:
            continue
        if not (truth := spellings.label_in(row, column)):
            foreign, first_foreign = foreign + 1, first_foreign or given
            continue
        level = bisect_right(_LEVELS, float(cells["confidence"])) - 1
        rows[level] += 1
        if cells["answer"] == truth:
            right[level] += 1
        else:
            confusions[truth, cells["answer"]] += 1
    by_confidence = [
        {
            "confidence": level,
            "rows": (above := sum(rows[index:])),
            "share": above / sum(rows),
            "accuracy": sum(right[index:]) / above,
        }
        for index, level in enumerate(_LEVELS)
        if rows[index]
    ]
    commonest = [
        {"truth": truth, "answer": answer, "rows": count}
        for (truth, answer), count in confusions.most_common(_SHOWN_CONFUSIONS)
    ]
    return Accuracy(sum(rows), sum(right), foreign, first_foreign, commonest, by_confidence)
