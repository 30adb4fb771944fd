"""A PDF's pages: the text of each, or its picture where it is a scan."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import TYPE_CHECKING, Any, NamedTuple

from chairlift.errors import PictureError
from chairlift.pictures.decoding import from_extra

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PAGES = 2000

_LONG_SIDE = 2048  # pixels: 175 dots an inch on A4
_STAMP = 100  # characters: a scanner's own, or a page's number, are no text of the page's

_lock = RLock()  # PDFium is not safe in threads, even for different documents


def is_pdf(data: bytes) -> bool:
    return data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


class Page(NamedTuple):
    text: str
    is_scan: bool  # its text, if it has any, is not what it says
    draw: Callable[[], "Image"]  # until the next page is taken


def pages_of(data: bytes) -> Iterator[Page]:
    """Blank ones are left out."""
    pdfium = from_extra("pypdfium2")
    with _reading():
        document = pdfium.PdfDocument(data)
    try:
        with _reading():
            document.init_forms()  # or what was filled in would not be drawn
            count = len(document)
        if count > MAX_PAGES:
            raise PictureError(f"has {count:,} pages, and the limit is {MAX_PAGES:,}")
        for index in range(count):
            with _reading():
                text = _text_of(page := document[index])
                is_scan = len(text) < _STAMP and (
                    _is_mostly_picture(page) if text else next(page.get_objects(), None) is not None
                )
                text = "\n".join(filter(None, [text, *_entries(page)]))
            if text or is_scan:
                yield Page(text, is_scan, partial(_drawn, page))
            with _reading():
                page.close()
    finally:
        with _lock:
            document.close()


def _text_of(page: Any) -> str:
    text = page.get_textpage().get_text_bounded().replace("\r\n", "\n")
    return text.replace("\x02", "").replace("\ufffe", "").strip()  # hyphens at the ends of lines


def _entries(page: Any) -> Iterator[str]:
    """What has been filled into a form or typed onto the page, which is no part of its text."""
    raw = from_extra("pypdfium2.raw")
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            kind = raw.FPDFAnnot_GetSubtype(annotation)
            if kind == raw.FPDF_ANNOT_FREETEXT:
                yield _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
            elif kind == raw.FPDF_ANNOT_WIDGET and page.formenv:
                field = page.formenv, annotation
                if (value := _string(raw.FPDFAnnot_GetFormFieldValue, *field)) not in ("", "Off"):
                    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, *field)
                    yield f"{name or _string(raw.FPDFAnnot_GetFormFieldName, *field)}: {value}"
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _string(read: Callable[..., int], *arguments: Any) -> str:
    size = read(*arguments, None, 0)
    read(*arguments, buffer := (ctypes.c_ushort * (size // 2))(), size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").strip()


def _drawn(page: Any) -> "Image":
    with _reading():
        return page.render(scale=_LONG_SIDE / max(page.get_size())).to_pil().convert("RGB")


def _is_mostly_picture(page: Any) -> bool:
    pictures = page.get_objects([from_extra("pypdfium2.raw").FPDF_PAGEOBJ_IMAGE])
    boxes = (picture.get_bounds() for picture in pictures)
    width, height = page.get_size()
    return sum((r - left) * (top - b) for left, b, r, top in boxes) > width * height / 4


@contextmanager
def _reading() -> Iterator[None]:
    pdfium = from_extra("pypdfium2")
    try:
        with _lock:
            yield
    except (pdfium.PdfiumError, ValueError) as error:
        locked = "password" in str(error)
        raise PictureError("needs a password" if locked else "is damaged") from None
