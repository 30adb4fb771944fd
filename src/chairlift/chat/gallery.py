"""The pictures of one conversation, each decoded and cut into tiles as it is read."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache

from chairlift.chat.marks import mark, split_at_marks
from chairlift.errors import ContextError, RequestError
from chairlift.memo import client_salt
from chairlift.pictures.decoding import decode, is_pillows, upright_rgb
from chairlift.pictures.sources import bytes_of
from chairlift.pictures.tile import Pieces, Tile
from chairlift.pictures.tiling import Tiling

MAX_PICTURES = 100  # in a conversation. Each page of a scan is one

_LOW_DETAIL = 256  # tokens
_REMEMBERED_BYTES = 2**25  # of pixels: clients send every picture again with each turn


@dataclass(frozen=True, kw_only=True)
class Viewer:
    """What a model makes of pictures."""

    tiling: Tiling | None = None
    why_blind: str = ""  # for a model that was made to see, and does not here
    most_tokens: int | None = None  # for each picture
    context: int = 0
    token: int = 0  # that fills a tile's place in the prompt
    fetches: bool = False  # from the web


BLIND = Viewer()


class Picture(NamedTuple):
    """One that has been cut already."""

    pieces: Pieces

    @property
    def tiles(self) -> list[Tile]:
        return [piece for piece in self.pieces if isinstance(piece, Tile)]


def _bytes_in(pages: list[Picture]) -> int:
    return sum(tile.pixels.nbytes for page in pages for tile in page.tiles)


_remembered = LRUCache[object, list[Picture]](_REMEMBERED_BYTES, _bytes_in)
_lock = Lock()


class Gallery:
    def __init__(self, viewer: Viewer = BLIND) -> None:
        self.viewer = viewer
        self.pictures: dict[str, Picture] = {}  # by their marks
        self._tokens = 0

    def add(self, source: Any, detail: Any = None) -> str:
        """Gives the marks of a picture's pages. Raises PictureError if it is at fault."""
        if isinstance(source, Picture):
            return self._keep(source)
        most, tiling = self.viewer.most_tokens, self.viewer.tiling
        assert tiling
        if detail == "low" and tiling.largest_tile(_LOW_DETAIL) <= tiling.largest_tile(most):
            most = min(most or _LOW_DETAIL, _LOW_DETAIL)
        if is_pillows(source):
            return "".join(self._cut([upright_rgb(source)], most))
        data = bytes_of(source, self.viewer.fetches)
        key = client_salt(), hashlib.sha256(data).digest(), tiling, most
        with _lock:
            pages = _remembered.get(key)
        if pages:
            return "".join(map(self._keep, pages))
        marks = self._cut(decode(data), most)
        if _bytes_in(pages := [self.pictures[each] for each in marks]) <= _REMEMBERED_BYTES:
            with _lock:
                _remembered[key] = pages
        return "".join(marks)

    def as_parts(self, text: str) -> str | list[dict[str, Any]]:
        """A message's content, in a form that needs no gallery."""
        if len(pieces := split_at_marks(text)) == 1:
            return text
        return [
            {"type": "image", "image": self.pictures[piece]}
            if index % 2
            else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]

    def expand(self, text: str) -> list[str | Tile]:
        """A prompt's texts and tiles in turn. Text beside a picture's own is tokenised with it."""
        expanded: list[Any] = [""]
        for index, part in enumerate(split_at_marks(text)):
            for piece in self.pictures[part].pieces if index % 2 else [part]:
                if isinstance(piece, Tile):
                    expanded += piece, ""
                else:
                    expanded[-1] += piece
        return expanded

    def _cut(self, images: Iterable[Any], most: int | None) -> list[str]:
        tiling = self.viewer.tiling
        assert tiling
        return [self._keep(Picture(tiling.cut(image, most))) for image in images]

    def _keep(self, picture: Picture) -> str:
        """Gives its mark. It checks the limits, so that no more are decoded than could be used."""
        if len(self.pictures) == MAX_PICTURES:
            message = f"there are over {MAX_PICTURES} pictures, which is the limit"
            raise RequestError(message, param="messages")
        self._tokens += sum(tile.tokens for tile in picture.tiles)
        if self._tokens > self.viewer.context:
            raise ContextError(
                f"the prompt is too long: its pictures have {self._tokens} tokens or more, and the "
                f"context holds {self.viewer.context}. Send fewer, or lower max_image_tokens",
                self._tokens,
            )
        new_mark = mark(len(self.pictures))
        self.pictures[new_mark] = picture
        return new_mark
