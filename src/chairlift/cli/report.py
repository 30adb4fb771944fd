"""Rows of figures as a table or as JSON, and as a chart."""

import json
from typing import Any

from chairlift.cli.flags import Flags
from chairlift.cli.output import table
from chairlift.files.formats import stamp
from chairlift.simulate.plots import chart
from chairlift.simulate.report import Report


def show(report: Report, flags: Flags) -> int:
    """Returns the command's exit status."""
    rows, labels = report.rows, report.labels
    if flags.json:
        from chairlift.bench.experiment import environment  # which loads the engine

        given = {key: value for key, value in vars(flags).items() if not callable(value)}
        about = {"environment": environment(), "flags": given}
        print(json.dumps({**stamp("bench"), **about, **report.extra, "rows": rows}, default=str))
    else:
        shown = {key: title for key, title in report.columns.items() if key in rows[0]}
        columns = {label: label.replace("_", " ") for label in labels} | shown
        print(table([each for row in rows for each in _with_range(row)], columns))
    if flags.plot:
        chart(flags.plot, rows, labels[0], labels[1:], report.charted)
    return 1 if any(row.get("failed") for row in rows) else 0


def _with_range(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A prediction's range goes in two rows below it."""
    ends = zip(*row.get("range", {}).values(), strict=True)
    return [row] + [
        {"workload": label} | dict(zip(row["range"], values, strict=True))
        for label, values in zip(("  range from", "  to"), ends, strict=False)
    ]
