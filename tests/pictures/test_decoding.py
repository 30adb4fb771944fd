"""Pictures as people take and save them, and PDFs."""

import struct
import sys
import zlib

import numpy as np
import pytest
from drawings import photo, saved, scan, sign, typeset
from PIL import Image

from chairlift.errors import PictureError
from chairlift.pictures import pdf
from chairlift.pictures.decoding import MAX_PIXELS, decode, is_picture, upright_rgb

SIGN = sign("A").resize((64, 48))
# How a camera stores an upright scene under each orientation, by EXIF's own description.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def distance(data, expected=SIGN):
    assert is_picture(data)
    (image,) = decode(data)
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, int) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_turned_by_its_exif(format):
    scene = photo(64, 48)
    for orientation, store in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        data = saved(Image.fromarray(store(np.asarray(scene))), format, exif=exif)
        assert distance(data, scene) < 8, orientation


def test_damaged_exif_is_passed_over():
    for exif in (
        b"Exif\0\0II*\0\xff\xff\xff\xff",
        b"Exif\0\0junk",
        b"Exif\0\0MM\0*\0\0\0\x08\0\x09",
    ):
        assert distance(saved(SIGN, "JPEG", exif=exif)) < 5


@pytest.mark.parametrize(
    "case", ["JPEG CMYK", "TIFF CMYK", "PNG P", "GIF P", "BMP RGB", "WEBP RGBA", "TIFF YCbCr"]
)
def test_colours_survive(case):
    format, mode = case.split()
    assert distance(saved(SIGN.convert(mode), format)) < 5


def test_what_is_transparent_is_white():
    hidden = np.dstack([np.asarray(photo(64, 48)), np.zeros((48, 64), np.uint8)])
    white = Image.new("RGB", (64, 48), "white")
    for image in (Image.fromarray(hidden), Image.fromarray(hidden).convert("LA")):
        assert distance(saved(image), white) == 0
    black = Image.new("P", (64, 48))
    for format in ("PNG", "GIF"):
        assert distance(saved(black, format, transparency=0), white) == 0


def test_deep_greys_are_scaled():
    grey = np.asarray(photo(64, 48).convert("L"))
    deep = {"PNG": grey.astype(np.uint16) * 257, "TIFF": grey / np.float32(255)}
    for format, values in [*deep.items(), ("TIFF", deep["PNG"].astype(">u2"))]:
        assert distance(saved(Image.fromarray(values), format), Image.fromarray(grey)) == 0


def test_a_tiff_gives_every_page_and_an_animation_its_first_frame():
    pages = [photo(20, 10, seed) for seed in range(3)]
    more = {"save_all": True, "append_images": pages[1:]}
    assert [page.tobytes() for page in decode(saved(pages[0], "TIFF", **more))] == [
        page.tobytes() for page in pages
    ]
    assert distance(saved(pages[0], "GIF", **more), pages[0]) < 5


def png_of(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    data = saved(SIGN)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is not JPEG"),
        (b"<svg/>", "is not JPEG"),
        (b"\0\0\0\x18ftypheic", "is HEIC"),
        (saved(photo(99, 99), "JPEG")[:-900], "is damaged"),
        (png_of(8192, 8192), "is damaged"),  # so its size has passed
        (png_of(8193, 8192), f"is 8,193 by 8,192, and a picture has 1 to {MAX_PIXELS:,} pixels"),
        (png_of(10**4, 10**4), "is 10,000 by 10,000"),
        (png_of(10**6, 10**6), "is too large"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(data, cause):
    with pytest.raises(PictureError, match=cause):
        list(decode(data))


def test_a_callers_image_is_left_as_it_was():
    image = photo(8, 4).convert("RGBA")
    image.getexif()[0x0112] = 6
    assert upright_rgb(image).size == (4, 8) and (image.size, image.mode) == ((8, 4), "RGBA")


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(PictureError, match=r"chairlift\[images\]"):
        list(decode(saved(SIGN)))


def test_a_pdf_gives_its_text_or_its_picture(monkeypatch):
    pages = pdf.pages_of(typeset("Total: 12.50", "", "Two"))
    assert [page[:2] for page in pages] == [("Total: 12.50", False), ("Two", False)]
    for page in pdf.pages_of(scan(SIGN)):
        assert page.is_scan and distance(saved(page.draw().resize(SIGN.size))) < 8
    with pytest.raises(PictureError, match="is damaged"):
        list(pdf.pages_of(b"%PDF-1.4 and no more"))
    monkeypatch.setattr(pdf, "MAX_PAGES", 2)
    with pytest.raises(PictureError, match="3 pages, and the limit is 2"):
        next(pdf.pages_of(typeset("a", "b", "c")))
