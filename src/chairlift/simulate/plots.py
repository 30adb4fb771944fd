"""Charts, through matplotlib from the `plot` extra."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chairlift.errors import OptionError

PALETTE = ("#1f6feb", "#e8710a", "#2da44e", "#8250df", "#cf222e", "#6e7781", "#0aa5a5", "#9a6700")


def check_plot(path: Path | None) -> None:
    """To be called before a long run, not after it."""
    if path is None:
        return
    if path.suffix.lower() not in (".png", ".svg"):
        raise OptionError(f"a picture is a .png or an .svg, unlike {path}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise OptionError("plots need matplotlib: install chairlift's plot extra") from None


def figure(
    rows: int, columns: int, width: float, height: float, **shared: bool
) -> tuple[Any, list[Any]]:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["text.parse_math"] = False  # a dollar in a file's name is only a dollar
    made = Figure(figsize=(width, height), dpi=130, layout="constrained")
    panels = list(made.subplots(rows, columns, squeeze=False, **shared).flat)  # type: ignore[call-overload]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_prop_cycle(color=PALETTE)
    return made, panels


def chart(
    path: Path,
    rows: Sequence[Mapping[str, Any]],
    x: str,
    series: Sequence[str],
    ys: Mapping[str, str],
) -> None:
    """A panel for each of `ys`: lines where `x` is a number, and bars otherwise."""
    made, panels = figure(1, len(ys), max(3.8 * len(ys), 6), 3.4)
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        groups.setdefault(", ".join(str(row[key]) for key in series), []).append(row)
    places = list(dict.fromkeys(row[x] for row in rows))
    for panel, (y, title) in zip(panels, ys.items(), strict=True):
        for index, (label, members) in enumerate(groups.items()):
            heights = [row.get(y, 0) for row in members]
            if isinstance(places[0], str):
                width = 0.8 / len(groups)
                lefts = [places.index(row[x]) - 0.4 + width * (index + 0.5) for row in members]
                panel.bar(lefts, heights, width, label=label)
                panel.set_xticks(range(len(places)), places)
            else:
                panel.plot(
                    [row[x] for row in members], heights, marker="o", markersize=4, label=label
                )
        panel.set(title=title, xlabel=x.replace("_", " "))
        panel.set_ylim(bottom=0)
    if series:
        made.legend(
            *panels[0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=4,
            frameon=False,
        )
    made.savefig(path)
