"""How a job's labels compare with a column of true ones."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from chairlift.batch.labels import Spellings
from chairlift.batch.layouts import Written
from chairlift.files.table import Row
from chairlift.protocol.schemas import Object

_LEVELS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_SHOWN_CONFUSIONS = 10


@dataclass(frozen=True)
class Accuracy:
    rows: int  # with a truth and an answer
    right: int  # in all of their labels
    foreign: int  # left out, since their true label is not one of the job's
    first_foreign: str | None
    multi_label: bool
    score: float  # the share that is right, or with several labels a row, their F1
    majority: str | None  # the commonest true label
    baseline: float  # the score for always answering that
    mean_recall: float
    by_label: list[Object]  # of the labels that are true of any row, the commonest first
    confusions: list[Object]  # the commonest first
    by_confidence: list[Object]  # of the rows at or above each level


def labels_in(written: Written, multi_label: bool) -> list[str]:
    """A CSV holds a list as JSON."""
    answer = written.cells["answer"]
    if written.failed:
        return []
    if not multi_label:
        return [answer]
    return json.loads(answer) if isinstance(answer, str) else answer


def accuracy(
    done: Iterable[tuple[Row, Written]],
    column: str,
    labels: Collection[str],
    multi_label: bool = False,
) -> Accuracy:
    spellings, counts = Spellings(labels), _Counts()
    foreign, first_foreign = 0, None
    for row, written in done:
        given = None
        with suppress(ValueError):  # a row of JSON lines may lack the column
            given = row.text(column)
        if written.failed or given is None or not (given or multi_label):
            continue
        if (truth := spellings.labels_in(row, column, multi_label)) is None:
            foreign, first_foreign = foreign + 1, first_foreign or given
            continue
        counts.add(truth, answer := labels_in(written, multi_label))
        if not multi_label:
            counts.add_confidence(float(written.cells["confidence"]), truth[0], answer[0])

    true, answered, found = counts.true, counts.answered, counts.found
    majority, most = true.most_common(1)[0] if true else (None, 0)
    by_label: list[Object] = [
        {"label": label, "rows": rows, "recall": found[label] / rows}
        | {"precision": found[label] / answered[label] if answered[label] else None}
        for label, rows in true.most_common()
    ]
    return Accuracy(
        rows=counts.rows,
        right=counts.right,
        foreign=foreign,
        first_foreign=first_foreign,
        multi_label=multi_label,
        score=_f1(found.total(), true.total(), answered.total()),
        majority=majority,
        baseline=_f1(most, true.total(), counts.rows),
        mean_recall=fmean(each["recall"] for each in by_label) if by_label else 0.0,
        by_label=by_label,
        confusions=[
            {"truth": truth, "answer": answer, "rows": count}
            for (truth, answer), count in counts.confusions.most_common(_SHOWN_CONFUSIONS)
        ],
        by_confidence=counts.by_confidence(),
    )


class _Counts:
    def __init__(self) -> None:
        self.rows = self.right = 0
        self.true, self.answered, self.found = Counter[str](), Counter[str](), Counter[str]()
        self.confusions = Counter[tuple[str, str]]()
        self._rows_at, self._right_at = [0] * len(_LEVELS), [0] * len(_LEVELS)

    def add(self, truth: list[str], answer: list[str]) -> None:
        self.rows += 1
        self.right += set(truth) == set(answer)
        self.true.update(truth)
        self.answered.update(answer)
        self.found.update(set(truth).intersection(answer))

    def add_confidence(self, confidence: float, truth: str, answer: str) -> None:
        level = bisect_right(_LEVELS, confidence) - 1
        self._rows_at[level] += 1
        if answer == truth:
            self._right_at[level] += 1
        else:
            self.confusions[truth, answer] += 1

    def by_confidence(self) -> list[Object]:
        return [
            {
                "confidence": level,
                "rows": (above := sum(self._rows_at[index:])),
                "share": above / self.rows,
                "accuracy": sum(self._right_at[index:]) / above,
            }
            for index, level in enumerate(_LEVELS)
            if self._rows_at[index]
        ]


def _f1(found: int, true: int, answered: int) -> float:
    """With one label a row, it is the share of rows that are right."""
    return 2 * found / max(true + answered, 1)
