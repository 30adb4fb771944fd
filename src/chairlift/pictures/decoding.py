"""From a file as people save it to upright RGB pixels."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from chairlift.errors import PictureError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**26  # a 64-megapixel phone's photo is just under it

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP")
_KNOWN = "JPEG, PNG, WebP, GIF, TIFF or BMP"
_BRANDS = {b"ftypavif": "AVIF"} | dict.fromkeys((b"ftypheic", b"ftypheix", b"ftypmif1"), "HEIC")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8[79]a|II[*+]\0|MM\0[*+]|BM....\0\0\0\0", re.S
)
_ORIENTATION = 0x0112
# For each of EXIF's orientations, the member of Pillow's Transpose that undoes it.
_UNDOING = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def from_extra(module: str) -> Any:
    """Imported at the first picture or PDF, so that no other start pays for it."""
    try:
        return import_module(module)
    except ImportError:
        raise PictureError("cannot be read until you pip install 'chairlift[images]'") from None


def is_pillows(source: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # whoever has made an image has imported it
    return pillow is not None and isinstance(source, pillow.Image)


def is_picture(data: bytes) -> bool:
    """To judge by its first bytes. Some of these are only known so that they can be named."""
    return bool(_SIGNATURE.match(data)) or data[4:12] in _BRANDS


def decode(data: bytes) -> Iterator["Image"]:
    """Every page of a TIFF, and the first frame of anything else."""
    pillow = from_extra("PIL.Image")
    if brand := _BRANDS.get(data[4:12]):
        raise PictureError(f"is {brand}: save it as {_KNOWN}")
    with _reading():
        image = pillow.open(io.BytesIO(data), formats=_FORMATS)
        pages = image.n_frames if image.format == "TIFF" else 1
    for page in range(pages):
        with _reading():
            image.seek(page)
        yield upright_rgb(image)


def upright_rgb(image: "Image") -> "Image":
    """The pixels are counted before any is decoded."""
    pillow = from_extra("PIL.Image")
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise _too_large(f"is {image.width:,} by {image.height:,}")
    with _reading():
        image.load()
        turn = None
        with suppress(Exception):  # damaged EXIF says nothing, and the pixels are still good
            turn = _UNDOING.get(image.getexif().get(_ORIENTATION, 1))
        if image.mode.startswith(("I", "F")):
            image = pillow.fromarray(_as_bytes(image))
        if image.has_transparency_data:  # what lies under it may be anything
            white = pillow.new("RGBA", image.size, "white")
            image = pillow.alpha_composite(white, image.convert("RGBA"))
        if image.mode != "RGB":
            image = image.convert("RGB")
        return image.transpose(pillow.Transpose[turn]) if turn else image


def _as_bytes(image: Any) -> Any:
    """Pillow's own conversion makes every level above 255 white."""
    import numpy as np  # which a worker that gets only text does without

    grey = np.asarray(image)
    if grey.dtype.itemsize == 2:
        return (grey >> 8).astype(np.uint8)
    grey = np.nan_to_num(grey.astype(np.float32))
    white = next((level for level in (1, 255, 65535) if grey.max() <= level), grey.max())
    return np.rint(grey.clip(0) * (255 / white)).astype(np.uint8)


@contextmanager
def _reading() -> Iterator[None]:
    pillow = from_extra("PIL.Image")
    try:
        with warnings.catch_warnings(action="ignore"):  # of its own limit, and of damaged tags
            yield
    except pillow.DecompressionBombError:
        raise _too_large("is too large") from None
    except pillow.UnidentifiedImageError:
        raise PictureError(f"is not {_KNOWN}, or its start is damaged") from None
    except Exception as error:  # a decoder can raise anything
        raise PictureError(f"is damaged: {str(error)[:80] or type(error).__name__}") from None


def _too_large(size: str) -> PictureError:
    return PictureError(f"{size}, and a picture has 1 to {MAX_PIXELS:,} pixels")
