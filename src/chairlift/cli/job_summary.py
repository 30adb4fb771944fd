"""What a batch job reports at its end: counts, and how far to trust its labels."""

from pathlib import Path

from chairlift.batch.accuracy import Accuracy
from chairlift.batch.accuracy_chart import headline
from chairlift.batch.job import JobStats
from chairlift.cli.output import table
from chairlift.cli.progress import duration
from chairlift.errors import brief


def summary(stats: JobStats, output: Path) -> str:
    answered, parts = stats.done - stats.failed, []
    if stats.labels and answered:
        counts = sorted(stats.labels.items(), key=lambda item: -item[1])
        rows = [{"label": name, "rows": n, "share": f"{n / answered:.0%}"} for name, n in counts]
        parts.append(table(rows))
    if stats.accuracy:
        parts += _accuracy(stats.accuracy)
    ending = f"{_rows(answered)} answered and {stats.failed:,} failed"
    ending += f", {stats.resumed:,} of them before this run" if stats.resumed else ""
    ending += f": {output} ({stats.seconds:.1f} s, of which {stats.row_seconds:.1f} s for the rows)"
    if stats.escaped:
        ending += (
            f"\na ' was put before cells that a spreadsheet would run as formulas "
            f"({stats.escaped:,} in this run): --no-escape leaves it out"
        )
    if stats.left:
        ending += f"\nrun it without --limit for the other {_rows(stats.left)}"
        if stats.row_seconds:
            ending += f", in about {duration(stats.seconds_for(stats.left))}"
    return "\n\n".join([*parts, ending])


def _accuracy(accuracy: Accuracy) -> list[str]:
    heading = headline(accuracy)
    if accuracy.majority:
        heading += (
            f"\nAlways answering {brief(accuracy.majority)} would get {accuracy.baseline:.1%}. "
            f"The labels' mean recall is {accuracy.mean_recall:.1%}"
        )
        if accuracy.score <= accuracy.baseline and accuracy.right < accuracy.rows:
            heading += "\nThis is no better than guessing: add examples, or try a larger model"
    if accuracy.foreign:
        heading += (
            f"\n{_rows(accuracy.foreign)} left out, whose truth is none of the labels, such as "
            f"{brief(accuracy.first_foreign)}"
        )
    levels = [
        {"confidence_from": row["confidence"], "rows": row["rows"]}
        | {key: f"{row[key]:.1%}" for key in ("share", "accuracy")}
        for row in accuracy.by_confidence
    ]
    by_label = [
        row | {key: f"{row[key]:.1%}" for key in ("recall", "precision") if row[key] is not None}
        for row in accuracy.by_label
    ]
    return [heading, *(table(rows) for rows in (by_label, levels, accuracy.confusions) if rows)]


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
