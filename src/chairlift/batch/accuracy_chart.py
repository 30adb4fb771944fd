"""How far a job's labels can be trusted, in a line and as a picture."""

from pathlib import Path
from textwrap import shorten

from chairlift.batch.accuracy import Accuracy
from chairlift.errors import OptionError
from chairlift.simulate.plots import figure


def headline(accuracy: Accuracy) -> str:
    if not accuracy.rows:
        return "No row has a true label to compare with"
    rows = "1 row" if accuracy.rows == 1 else f"{accuracy.rows:,} rows"
    if accuracy.multi_label:
        return f"F1 {accuracy.score:.1%}: {accuracy.right:,} wholly right of {rows}"
    return f"Accuracy {accuracy.score:.1%}: {accuracy.right:,} right of {rows}"


def draw(accuracy: Accuracy, path: Path) -> None:
    if not accuracy.rows:
        raise OptionError(f"{path} is not drawn, since no row has one of the labels as its truth")
    made, (curve, bars) = figure(1, 2, 11, 3.8)
    levels = [row["confidence"] for row in accuracy.by_confidence]
    for key, name in (("accuracy", "their accuracy"), ("share", "their share of the rows")):
        heights = [100 * row[key] for row in accuracy.by_confidence]
        curve.plot(levels, heights, marker="o", markersize=4, label=name)
    curve.axhline(100 * accuracy.baseline, color="grey", ls=":", label="always the commonest label")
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
    made.suptitle(headline(accuracy), x=0.01, ha="left", weight="bold")
    made.savefig(path)
