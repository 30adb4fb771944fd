"""A schedule as text: one row for each slot, one column for each step."""

from collections.abc import Iterator, Mapping
from string import ascii_uppercase

MAX_COLUMNS = 400


def letter(request: int) -> str:
    """A to Z, then AA, AB and so on."""
    rest, last = divmod(request, 26)
    return (letter(rest - 1) if rest else "") + ascii_uppercase[last]


def slot_table(
    cells: Mapping[tuple[int, int], str],
    slots: int,
    steps: range,
    width: int,
    totals: Mapping[int, int] = {},
) -> str:
    """`cells` is keyed by slot and step. Long schedules wrap, and very long ones are cut off."""
    shown = steps[:MAX_COLUMNS]
    size = (
        max([len(str(shown.stop)), *(len(str(x)) for x in [*cells.values(), *totals.values()])]) + 1
    )
    names = [f"slot {slot + 1}" for slot in range(slots)]
    if any(slot == slots for slot, _ in cells):
        names.append("no slot")
    across = max((width - 10) // size, 1)

    def block(columns: range) -> Iterator[str]:
        yield f"{'step':<10}" + "".join(f"{step + 1:>{size}}" for step in columns)
        for slot, name in enumerate(names):
            row = "".join(f"{cells.get((slot, step), '.'):>{size}}" for step in columns)
            yield f"{name:<10}{row}"
        if totals:
            yield f"{'tokens':<10}" + "".join(f"{totals.get(step, 0):>{size}}" for step in columns)

    blocks = ["\n".join(block(shown[at : at + across])) for at in range(0, len(shown), across)]
    if len(shown) < len(steps):
        blocks.append(f"({len(steps) - len(shown):,} more steps are not shown)")
    return "\n\n".join(blocks)
