"""What a batch job reports at its end: counts, and how far to trust its labels."""

from pathlib import Path
from textwrap import shorten

from chairlift.batch.accuracy import Accuracy
from chairlift.batch.job import Tally
from chairlift.cli.output import table
from chairlift.cli.progress import duration
from chairlift.errors import OptionError, brief
from chairlift.simulate.plots import figure


def summary(tally: Tally, output: Path) -> str:
    answered, parts = tally.done - tally.failed, []
    if tally.labels and answered:
        counts = sorted(tally.labels.items(), key=lambda item: -item[1])
        rows = [{"label": name, "rows": n, "share": f"{n / answered:.0%}"} for name, n in counts]
        parts.append(table(rows))
    if tally.accuracy:
        parts += _accuracy(tally.accuracy)
    ending = f"{_rows(answered)} answered and {tally.failed:,} failed"
    ending += f", {tally.resumed:,} of them before this run" if tally.resumed else ""
    ending += f": {output} ({tally.seconds:.1f} s)"
    if tally.escaped:
        ending += (
            f"\na ' was put before cells that a spreadsheet would run as formulas "
            f"({tally.escaped:,} in this run): --no-escape leaves it out"
        )
    if tally.left:
        ending += f"\nrun it without --limit for the other {_rows(tally.left)}"
        ending += f", in about {duration(tally.seconds_for(tally.left))}" if tally.seconds else ""
    return "\n\n".join([*parts, ending])


def draw(accuracy: Accuracy, path: Path) -> None:
    if not accuracy.rows:
        raise OptionError(f"{path} is not drawn, since no row has one of the labels as its truth")
    made, (curve, bars) = figure(1, 2, 11, 3.8)
    levels = [row["confidence"] for row in accuracy.by_confidence]
    for key, name in (("accuracy", "their accuracy"), ("share", "their share of the rows")):
        heights = [100 * row[key] for row in accuracy.by_confidence]
        curve.plot(levels, heights, marker="o", markersize=4, label=name)
    curve.set(title="Rows above a confidence", xlabel="confidence", ylabel="%", ylim=(0, 104))
    curve.legend(frameon=False)
    confusions = accuracy.confusions[::-1]
    names = [
        " → ".join(
            shorten(row[key].replace("_", " "), 36, placeholder="…") for key in ("truth", "answer")
        )
        for row in confusions
    ]
    bars.bar_label(bars.barh(range(len(names)), [row["rows"] for row in confusions]), padding=2)
    bars.set(title="Confusions, truth → answer" if names else "No confusions", xticks=[])
    bars.set_yticks(range(len(names)), names, fontsize=8)
    made.suptitle(_headline(accuracy), x=0.01, ha="left", weight="bold")
    made.savefig(path)


def _accuracy(accuracy: Accuracy) -> list[str]:
    headline = _headline(accuracy) if accuracy.rows else "No row has a true label to compare with"
    if accuracy.foreign:
        headline += (
            f"\n{_rows(accuracy.foreign)} left out, whose truth is none of the labels, such as "
            f"{brief(accuracy.first_foreign)}"
        )
    levels = [
        {"confidence_from": row["confidence"], "rows": row["rows"]}
        | {key: f"{row[key]:.1%}" for key in ("share", "accuracy")}
        for row in accuracy.by_confidence
    ]
    return [headline, *(table(rows) for rows in (levels, accuracy.confusions) if rows)]


def _headline(accuracy: Accuracy) -> str:
    share = accuracy.right / accuracy.rows
    return f"Accuracy {share:.1%}: {accuracy.right:,} right of {_rows(accuracy.rows)}"


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
