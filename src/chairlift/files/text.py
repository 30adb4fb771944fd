"""Lines of text, whatever the encoding and the line ends."""

import hashlib
import io
import logging
import math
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

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # with more, short texts are misread
_BINARY = {b"PK\x03\x04": "an Excel or zip file", b"\x1f\x8b": "compressed", b"PAR1": "Parquet"}
_CONTINUATION = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)  # in UTF-8 or UTF-16
_INVALID = re.compile("[\udc80-\udcff]")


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
        self.encoding = self._choose_encoding()

    def __enter__(self) -> "TextFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.raw.close()

    def lines(self) -> Iterator[str]:
        """Each with a newline at its end. Bad bytes become lone surrogates: see `flaw`."""
        self.raw.seek(0)
        errors = "replace" if self.encoding.startswith(("utf_16", "utf_32")) else "surrogateescape"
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

    def _choose_encoding(self) -> str:
        from charset_normalizer import from_bytes

        for mark, kind in _BINARY.items():
            if next(self._blocks(), b"").startswith(mark):
                raise OptionError(f"{self.name} is {kind}: save it as text, CSV or JSONL")
        matches = from_bytes(
            self._sample(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        if not matches:
            raise OptionError(f"{self.name} is neither Unicode nor Windows-1252: save it as UTF-8")
        # The matches are those that decode. By its own ranking, a short "£5" would become "Â£5".
        match = min(matches, key=lambda match: match.encoding == "cp1252")
        if match.encoding == "cp1252":
            log.warning("%s is not UTF-8, so it is read as Windows-1252", self.name)
        return "utf_8_sig" if match.encoding == "utf_8" and match.bom else match.encoding

    def _sample(self) -> bytes:
        """One block keeps memory flat: the first that is not ASCII, to the end of a character."""
        sample = next((block for block in self._blocks() if not block.isascii()), b"")
        after = self.raw.read(1024)
        ends = (at for at in range(0, len(after), 4) if not _CONTINUATION.match(after, at))
        return sample + after[: next(ends, len(after))]


def flaw(text: str) -> str | None:
    """Why a line cannot be used, if it cannot."""
    if text.strip() == TOO_LONG:
        return f"it is longer than {MAX_LINE:,} characters"
    if "\0" in text:
        return "it has NUL characters, as UTF-16 without a byte-order mark has: save it as UTF-8"
    return "it has bytes that are not valid UTF-8" if _INVALID.search(text) else None
