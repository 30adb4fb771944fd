"""How much of each kind of work a step holds."""

from collections.abc import Collection
from typing import Annotated, NamedTuple

from pydantic import Field, PositiveInt

Share = Annotated[float, Field(ge=0, le=1)]


class Structure(NamedTuple):
    """What makes a model's work grow more slowly than its rows and their positions."""

    windows: tuple[tuple[PositiveInt, Share], ...] = ()  # each with its share of the attention
    routed_share: Share = 0.0  # of all experts, that one row uses
    spread: Share = 0.85  # n rows touch as many experts as n ** spread that choose at random

    def attended(self, start: int, rows: int) -> tuple[float, float]:
        """The pairs of these rows, and the earlier positions that they read."""
        pairs: float = rows * start + rows * (rows + 1) // 2
        earlier: float = start
        for window, share in self.windows:
            before, after = max(start - window, 0), max(start + rows - window, 0)
            pairs -= share * (after * (after + 1) - before * (before + 1)) / 2
            earlier -= share * max(start + 1 - window, 0)
        return pairs, earlier

    def touched(self, rows: int) -> float:
        return 1 - (1 - self.routed_share) ** rows**self.spread if rows else 0.0


class Shape(NamedTuple):
    structure: Structure = Structure()
    rows: int = 0
    outputs: int = 0  # rows that need logits
    pairs: float = 0  # of a query and a position that it attends to
    context: float = 0  # positions whose KV is read
    sequences: int = 0
    states: int = 0  # recurrent ones that are written: one for each sequence, and for each guess
    touched: float = 0  # the share of the experts that is read: expected, or as it was reported

    def plus(self, start: int, rows: int, outputs: int, sequences: int = 1) -> "Shape":
        """With `rows` more from position `start`, of a new sequence or of one already counted."""
        pairs, earlier = self.structure.attended(start, rows)
        return self._with(rows, outputs, pairs, sequences * earlier + rows, sequences)

    def plus_decodes(self, lengths: Collection[int], times: int = 1) -> "Shape":
        seen: float = sum(lengths)
        for window, share in self.structure.windows:
            seen -= share * sum(length - window for length in lengths if length > window)
        count = times * len(lengths)
        return self._with(count, count, times * seen, times * seen, count)

    def _with(
        self, rows: int, outputs: int, pairs: float, context: float, sequences: int
    ) -> "Shape":
        return Shape(
            self.structure,
            self.rows + rows,
            self.outputs + outputs,
            self.pairs + pairs,
            self.context + context,
            self.sequences + sequences,
            self.states + (sequences or rows),
            self.structure.touched(self.rows + rows),
        )
