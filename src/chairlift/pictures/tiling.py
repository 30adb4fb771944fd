"""How a picture is resized and cut into tiles. Each rule gives the pixels that transformers gives.

A *cell* is the square of pixels that becomes one token.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from chairlift.errors import PictureError
from chairlift.pictures.tile import Pieces, Tile

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_IMAGE_TOKENS = 1120
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as Pillow and preprocessor_config.json number them

_MOST_ASPECT = 200


@dataclass(frozen=True, kw_only=True)
class Tiling(ABC):
    """`most` is a limit on a picture's tokens. Without one, the model's own holds, to a point."""

    cell: int
    resample: int
    placeholder: str  # what the chat template writes for a picture
    token: str  # what a tile's rows are in the prompt
    before: str = ""
    after: str = ""

    @abstractmethod
    def size(self, width: int, height: int, most: int | None) -> tuple[int, int]:
        """The width and height that a picture is resized to."""

    @abstractmethod
    def largest_tile(self, most: int | None) -> int:
        """In tokens."""

    def cut(self, image: "Image", most: int | None) -> Pieces:
        resized = image.resize(self.size(*image.size, most), self.resample)
        return self.before, self._tile(resized), self.after

    def _tile(self, image: "Image") -> Tile:
        import numpy as np  # which a worker that gets only text does without

        rows, columns = image.height // self.cell, image.width // self.cell
        pixels = np.ascontiguousarray(np.asarray(image)[: rows * self.cell, : columns * self.cell])
        digest = hashlib.sha256(repr(pixels.shape).encode())
        digest.update(pixels.data)
        return Tile(pixels, rows, columns, digest.digest())


@dataclass(frozen=True, kw_only=True)
class Squashed(Tiling):
    """Gemma 3's: every picture becomes one square."""

    side: int

    def size(self, width: int, height: int, most: int | None) -> tuple[int, int]:
        return self.side, self.side

    def largest_tile(self, most: int | None) -> int:
        return (self.side // self.cell) ** 2


@dataclass(frozen=True, kw_only=True)
class WithinArea(Tiling):
    """Qwen's: a picture keeps its size, to the nearest cell, unless it is too small or large."""

    least_pixels: int
    most_pixels: int

    def size(self, width: int, height: int, most: int | None) -> tuple[int, int]:
        if max(width, height) > _MOST_ASPECT * min(width, height):
            raise PictureError(f"is {width:,} by {height:,}: one side is over 200 times the other")
        tokens = self.largest_tile(most)
        largest = min(self.most_pixels, tokens * self.cell**2)
        smallest = min(self.least_pixels, largest)
        cells = [round(side / self.cell) for side in (width, height)]
        area = math.prod(cells) * self.cell**2
        if area < smallest:
            factor = math.sqrt(smallest / (width * height))
            cells = [math.ceil(side * factor / self.cell) for side in (width, height)]
        if math.prod(cells) > tokens:
            factor = math.sqrt(width * height / largest)
            cells = [math.floor(side / factor / self.cell) for side in (width, height)]
        columns, rows = (min(max(count, 1), tokens) for count in cells)
        return columns * self.cell, rows * self.cell

    def largest_tile(self, most: int | None) -> int:
        return max(min(most or DEFAULT_IMAGE_TOKENS, self.most_pixels // self.cell**2), 1)


@dataclass(frozen=True, kw_only=True)
class ToBudget(Tiling):
    """Gemma 4's: a picture is scaled up or down to one of the budgets that it was trained with."""

    budget: int  # tokens, by default

    BUDGETS = (70, 140, 280, 560, 1120)

    def size(self, width: int, height: int, most: int | None) -> tuple[int, int]:
        tokens = self.largest_tile(most)
        factor = math.sqrt(tokens * self.cell**2 / (width * height))
        columns, rows = (math.floor(factor * side / self.cell) for side in (width, height))
        if not rows:
            columns, rows = min(width // height, tokens), 1
        if not columns:
            columns, rows = 1, min(height // width, tokens)
        return columns * self.cell, rows * self.cell

    def largest_tile(self, most: int | None) -> int:
        within = (budget for budget in self.BUDGETS if budget <= (most or self.budget))
        return max(within, default=self.BUDGETS[0])


@dataclass(frozen=True, kw_only=True)
class Split(Tiling):
    """SmolVLM's: a grid of squares, and then the whole picture squashed into one more."""

    side: int  # of a square
    longest: int  # side of the picture, before it is stretched to whole squares
    splits: bool

    def size(self, width: int, height: int, most: int | None) -> tuple[int, int]:
        for longest in range(self.longest, 0, -self.side):
            size = _with_longest_side(width, height, longest)
            squares = math.prod(self._grid(*size)) + 1
            if squares * self.largest_tile(most) <= (most or DEFAULT_IMAGE_TOKENS):
                break
        return size

    def largest_tile(self, most: int | None) -> int:
        return (self.side // self.cell) ** 2

    def cut(self, image: "Image", most: int | None) -> Pieces:
        side, pieces = self.side, list[str | Tile]()
        image = image.resize(self.size(*image.size, most), self.resample)
        columns, rows = self._grid(*image.size)
        if rows * columns > 1:
            image = image.resize((columns * side, rows * side), self.resample)
            for row in range(rows):
                for column in range(columns):
                    box = column * side, row * side, (column + 1) * side, (row + 1) * side
                    pieces.append(f"{self.before}<row_{row + 1}_col_{column + 1}>")
                    pieces.append(self._tile(image.crop(box)))
                pieces.append("\n")
            pieces.append("\n")
        whole = self._tile(image.resize((side, side), self.resample))
        return *pieces, f"{self.before}<global-img>", whole, self.after

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of squares."""
        if not self.splits:
            return 1, 1
        along = math.ceil(max(width, height) / self.side)
        across = math.ceil(_other_side(width, height, along * self.side) / self.side) or 1
        return (along, across) if width >= height else (across, along)


def _with_longest_side(width: int, height: int, longest: int) -> tuple[int, int]:
    other = _other_side(width, height, longest)
    other = max(other + other % 2, 1)
    return (longest, other) if width >= height else (other, longest)


def _other_side(width: int, height: int, longest: int) -> int:
    """In transformers' order of operations, since the last bit can decide a pixel."""
    aspect = width / height
    return int(longest / aspect if width >= height else longest * aspect)
