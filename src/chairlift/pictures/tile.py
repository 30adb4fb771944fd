"""A picture as an engine gets it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Tile:
    """Pixels that a tower takes in one piece: a whole picture, or a part of a large one.

    They become a grid of tokens, which lie in the prompt row by row from `start` on.
    """

    pixels: "NDArray[np.uint8]"  # y, x, RGB
    rows: int
    columns: int
    digest: bytes  # of all the above
    start: int = 0

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


# What stands for a picture in a prompt: its tiles, and the text that the model expects around them.
Pieces = tuple[str | Tile, ...]
