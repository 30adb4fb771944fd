"""Lines of text, whatever the encoding and the line ends."""

import codecs
import io
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from chairlift.errors import OptionError, brief
from chairlift.files.source import Source

log = logging.getLogger("chairlift")

MAX_LINE = 16 * 2**20  # characters
TOO_LONG = "\udcff"  # stands in for a longer line; no valid text holds it

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # with more, short texts are misread
_CONTINUATION = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)  # in UTF-8 or UTF-16
_INVALID = "\udc80"  # stands in for bytes that do not decode

codecs.register_error("chairlift", lambda error: (_INVALID, error.end))


class TextFile:
    def __init__(self, source: Source | str | Path, encoding: str | None = None) -> None:
        self._source = source if isinstance(source, Source) else Source(source)
        self.name, self.raw = self._source.name, self._source.raw
        if self._source.kind:
            raise OptionError(f"{self.name} is {self._source.kind}: save it as text, CSV or JSONL")
        self.encoding = checked_encoding(encoding) if encoding else self._choose_encoding()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.raw.close()

    def lines(self) -> Iterator[str]:
        """Each with a newline at its end. Bad bytes become lone surrogates: see `flaw`."""
        self.raw.seek(0)
        reader = io.TextIOWrapper(self.raw, self.encoding, "chairlift")
        try:
            while line := reader.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE and not line.endswith("\n"):
                    while line and not line.endswith("\n"):
                        line = reader.readline(MAX_LINE)
                    line = TOO_LONG + "\n"
                yield line.removeprefix("\ufeff")  # files joined with cat have a mark each
        except UnicodeError as error:  # as for UTF-16 with no mark and no stated byte order
            raise OptionError(f"{self.name} cannot be read as {self.encoding}: {error}") from None
        finally:
            if not self.raw.closed:
                reader.detach()

    def _choose_encoding(self) -> str:
        from charset_normalizer import from_bytes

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
        sample = next((block for block in self._source.blocks() if not block.isascii()), b"")
        after = self.raw.read(1024)
        ends = (at for at in range(0, len(after), 4) if not _CONTINUATION.match(after, at))
        return sample + after[: next(ends, len(after))]


def checked_encoding(name: str) -> str:
    """Its one name, whichever of its aliases is given."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise OptionError(
            f"there is no encoding {brief(name)}: use one such as utf-8, cp1251 or shift_jis"
        ) from None
    return codecs.lookup(name).name.replace("-", "_")


def flaw(text: str) -> str | None:
    """Why a line cannot be used, if it cannot."""
    if text.strip() == TOO_LONG:
        return f"it is longer than {MAX_LINE:,} characters"
    if "\0" in text:
        return "it has NUL characters, as UTF-16 without a byte-order mark has: save it as UTF-8"
    if _INVALID in text:
        return "it has bytes that are not valid in the file's encoding: save it as UTF-8"
    return None
