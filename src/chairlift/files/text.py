"""Lines of text, whatever the encoding's mark and the line ends."""

import codecs
import hashlib
import io
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from chairlift.errors import OptionError

log = logging.getLogger("chairlift")

MAX_LINE = 16 * 2**20  # characters
TOO_LONG = "\udcff"  # stands in for a longer line; no valid text holds it

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BINARY = {b"PK\x03\x04": "an Excel or zip file", b"\x1f\x8b": "compressed", b"PAR1": "Parquet"}
_INVALID = re.compile("[\udc80-\udcff]")
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


class TextFile:
    """A file, or standard input for "-". It can be read more than once."""

    def __init__(self, path: str | Path) -> None:
        self.name = "standard input" if str(path) == "-" else str(path)
        try:
            self.raw: IO[bytes] = sys.stdin.buffer if str(path) == "-" else Path(path).open("rb")  # noqa: SIM115
            if not self.raw.seekable():
                pipe, self.raw = self.raw, tempfile.TemporaryFile()  # noqa: SIM115
                shutil.copyfileobj(pipe, self.raw)
        except OSError as error:
            raise OptionError(f"{self.name} cannot be read: {error.strerror}") from None
        self.encoding = self._detect()

    def __enter__(self) -> "TextFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.raw.close()

    def lines(self) -> Iterator[str]:
        """Each with a newline at its end. Bad bytes become lone surrogates: see `flaw`."""
        self.raw.seek(0)
        errors = "replace" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        reader = io.TextIOWrapper(self.raw, self.encoding, errors)
        try:
            while line := reader.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE and not line.endswith("\n"):
                    while line and not line.endswith("\n"):
                        line = reader.readline(MAX_LINE)
                    line = TOO_LONG + "\n"
                yield line.removeprefix("\ufeff")  # files joined with cat have a mark each
        finally:
            if not self.raw.closed:
                reader.detach()

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for block in self._blocks():
            digest.update(block)
        return digest.hexdigest()

    def _blocks(self) -> Iterator[bytes]:
        self.raw.seek(0)
        return iter(lambda: self.raw.read(2**18), b"")

    def _detect(self) -> str:
        self.raw.seek(0)
        head = self.raw.read(4096)
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        for mark, kind in _BINARY.items():
            if head.startswith(mark):
                raise OptionError(f"{self.name} is {kind}: save it as text, CSV or JSONL")
        if head.count(0) > len(head) / 4:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        invalid = False
        for text in codecs.iterdecode(self._blocks(), "utf-8", "surrogateescape"):
            if not text.isascii() and _BEYOND_ASCII.search(text):
                return "utf-8"
            invalid = invalid or not text.isascii()
        if invalid:
            log.warning("%s is not UTF-8, so it is read as Windows-1252", self.name)
        return "cp1252" if invalid else "utf-8"


def flaw(text: str) -> str | None:
    """Why a line cannot be used, if it cannot."""
    if text.strip() == TOO_LONG:
        return f"it is longer than {MAX_LINE:,} characters"
    return "it has bytes that are not valid UTF-8" if _INVALID.search(text) else None
