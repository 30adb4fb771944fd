"""Rows of figures as a table or as JSON, and as a chart."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chairlift.cli.flags import Flags
from chairlift.cli.output import table
from chairlift.files.formats import stamp


@dataclass(frozen=True)
class Report:
    rows: list[dict[str, Any]]
    labels: Sequence[str]  # the first is the chart's x, and the others tell its series apart
    columns: Mapping[str, str]
    charted: Mapping[str, str]
    extra: Mapping[str, Any] = field(default_factory=dict)

    def show(self, flags: Flags) -> int:
        from chairlift.bench.experiment import environment
        from chairlift.simulate.plots import chart

        if flags.json:
            given = {key: value for key, value in vars(flags).items() if not callable(value)}
            about = {"environment": environment(), "flags": given}
            print(
                json.dumps(
                    {**stamp("bench"), **about, **self.extra, "rows": self.rows}, default=str
                )
            )
        else:
            shown = {key: title for key, title in self.columns.items() if key in self.rows[0]}
            columns = {label: label.replace("_", " ") for label in self.labels} | shown
            print(table([each for row in self.rows for each in _with_range(row)], columns))
        if flags.plot:
            chart(flags.plot, self.rows, self.labels[0], self.labels[1:], self.charted)
        return 1 if any(row.get("failed") for row in self.rows) else 0


def _with_range(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A prediction's range goes in two rows below it."""
    ends = zip(*row.get("range", {}).values(), strict=True)
    return [row] + [
        {"workload": label} | dict(zip(row["range"], values, strict=True))
        for label, values in zip(("  range from", "  to"), ends, strict=False)
    ]
