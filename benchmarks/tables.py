"""Rewrites the tables in docs/performance.md, and the manual's charts, from benchmarks/results.

    python benchmarks/tables.py

A table follows a comment that names its results, which have to be from one machine:

    <!-- FILE,... [LIST] [KEY=VALUE...]: KEY HEADING; KEY HEADING; ... -->

A heading that ends in % or x formats its column as a share or a ratio. In a key or a value, + is
a space.
"""

import json
import re
from pathlib import Path

from chairlift.bench.experiment import Row, environment
from chairlift.cli.output import table

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
RESULTS = ROOT / "benchmarks" / "results"
MARKED = re.compile(r"^(<!-- (?!not run)(.+?): (.+) -->\n)\n?(?:\|.*\n)*\n*", re.MULTILINE)
FORMATS = {"%": "{:.1%}", "x": "{:.2f}\N{MULTIPLICATION SIGN}"}


def report(rows: list[Row], out: Path | None) -> None:
    """How a script ends: it prints its rows, and stores them with the machine's description."""
    print(table([{key: value for key, value in row.items() if key != "runs"} for row in rows]))
    if out:
        out.write_text(json.dumps({"environment": environment(), "rows": rows}) + "\n")


def ratio_range(ratios: list[float]) -> str:
    return f"{min(ratios):.2f}\N{EN DASH}{max(ratios):.2f}"


def stored(name: str) -> dict:
    return json.loads((RESULTS / f"{name}.json").read_text())


def render(marked: re.Match[str]) -> str:
    names, *words = marked[2].split()
    wanted = dict(word.replace("+", " ").split("=") for word in words if "=" in word)
    results = [stored(name) for name in names.split(",")]
    if any(result["environment"] != results[0]["environment"] for result in results[1:]):
        raise SystemExit(f"{names} are from different machines")
    listed = next((word for word in words if "=" not in word), "rows")
    rows = [result.get("flags", {}) | row for result in results for row in result[listed]]
    rows = [row for row in rows if all(row[key] in wanted[key].split(",") for key in wanted)]
    columns = {}
    for column in marked[3].split("; "):
        key, *heading = column.split()
        key = key.replace("+", " ")
        if heading and heading[-1] in FORMATS:
            form = FORMATS[heading.pop()]
            rows = [row | {key: form.format(row[key])} if key in row else row for row in rows]
        columns[key] = " ".join(heading) or key.replace("_", " ")
    return f"{marked[1]}\n{table(rows, columns)}\n\n"


def rewritten() -> str:
    return MARKED.sub(render, PAGE.read_text())


if __name__ == "__main__":
    import compare
    import quality

    PAGE.write_text(rewritten())
    compare.draw(stored("peers")["sides"], ROOT / "docs/images/speed.png")
    quality.draw("SmolLM2-360M", stored("quality")["rows"], ROOT / "docs/images/quality.png")
