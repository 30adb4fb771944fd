"""Lines of text, whatever the encoding and the line ends."""

import codecs
import io
import logging
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Self

from chairlift.errors import OptionError, brief
from chairlift.files.source import Source

log = logging.getLogger("chairlift")

MAX_LINE = 16 * 2**20  # characters
TOO_LONG = "\udcff"  # stands in for a longer line; no valid text holds it

# Those that spreadsheets and editors save in. With rarer ones, short Western texts are misread.
# One or two letters that are not ASCII say too little to choose any but the commonest.
_COMMONEST = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"),
    *("cp1252", "mac-roman", "cp932", "cp949", "gb18030", "big5hkscs"),
]
_ENCODINGS = [
    *_COMMONEST,
    *(f"cp{page}" for page in (874, 1250, 1251, *range(1253, 1259))),
    *("euc_jis_2004", "iso8859-2", "koi8-r"),
]
# One £ or curly quote fits many about as well, and most such files are in this one.
_HEAD_START: dict[str | None, float] = {"cp1252": 0.005}
_CONTROLS = bytes(byte for byte in range(1, 32) if byte not in b"\t\n\r")
_SAMPLE_BYTES = 200_000
_REMEDY = "save it as UTF-8, or give a batch job its --encoding"
_INVALID = "\udc80"  # stands in for bytes that do not decode

codecs.register_error("chairlift", lambda error: (_INVALID, error.end))


class TextFile:
    def __init__(self, source: Source | str | Path, encoding: str | None = None) -> None:
        self._source = source if isinstance(source, Source) else Source(source)
        self.name, self.raw = self._source.name, self._source.raw
        if self._source.kind:
            raise OptionError(f"{self.name} is {self._source.kind}: save it as text, CSV or JSONL")
        self.encoding = checked_encoding(encoding) if encoding else self._detected()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.raw.close()

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """Each with its end, which `newline` treats as `open` does.

        Bad bytes become lone surrogates: see `flaw`.
        """
        self.raw.seek(0)
        reader = io.TextIOWrapper(self.raw, self.encoding, "chairlift", newline)
        try:
            while line := reader.readline(MAX_LINE + 2):
                if len(line) > MAX_LINE and len(line.rstrip("\r\n")) > MAX_LINE:
                    while line and not line.endswith(("\r", "\n")):
                        line = reader.readline(MAX_LINE)
                    line = TOO_LONG + "\n"
                yield line.removeprefix("\ufeff")  # files joined with cat have a mark each
        except UnicodeError as error:  # as for UTF-16 with no mark and no stated byte order
            raise OptionError(f"{self.name} cannot be read as {self.encoding}: {error}") from None
        finally:
            if not self.raw.closed:
                reader.detach()

    def _detected(self) -> str:
        encoding = detect_encoding(sample := sample_of(self._source))
        if encoding and encoding.startswith("utf"):
            return encoding
        if (is_damaged := _is_damaged_utf8(sample)) or not encoding:
            self.raw.close()
            cause = "is UTF-8 with some bytes that are not" if is_damaged else "is not text"
            raise OptionError(
                f"{self.name} {cause}: save it again, or give a batch job its --encoding. With "
                "--encoding utf-8, only the rows with such bytes fail"
            )
        example = brief(sample.strip().splitlines()[0].decode(encoding, "replace"))
        log.info("%s is read as %s, as in %s: if not, %s", self.name, encoding, example, _REMEDY)
        return encoding


def read_text(path: str | Path) -> str:
    with TextFile(path) as file:
        return "".join(file.lines())


def decoded(content: bytes) -> str | None:
    """The text of a file that came in a request, or None if it is not text. Nothing is logged."""
    source = Source("", content=content)
    encoding = None if source.kind else detect_encoding(sample := sample_of(source))
    if not encoding or (not encoding.startswith("utf") and _is_damaged_utf8(sample)):
        return None
    text = content.decode(encoding, "chairlift").removeprefix("\ufeff")
    return None if _INVALID in text or "\0" in text else text


def detect_encoding(sample: bytes) -> str | None:
    if sample.isspace():
        return "utf_8"  # of which ASCII is a part. Most runs need not load the detector
    import chardet

    ranked = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=_SAMPLE_BYTES,
        include_encodings=_ENCODINGS if len(set(sample) - set(range(128))) > 2 else _COMMONEST,
        compat_names=False,
    )
    found = max(ranked, key=lambda each: each["confidence"] + _HEAD_START.get(each["encoding"], 0))
    return found["encoding"] and checked_encoding(found["encoding"])


def _is_damaged_utf8(sample: bytes) -> bool:
    """The detector's confidence cannot tell: a stray byte often scores higher than a £ does."""
    text = sample.decode("utf_8", "replace")
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd") > 0


def sample_of(source: Source) -> bytes:
    """The lines that are not ASCII, wherever they are. The rest would only outweigh them."""
    start = next(source.blocks(), b"")
    if b"\0" in start[:4]:  # characters of two or four bytes cannot be split into lines
        return start
    sample = b"\n" if start[:1].isascii() else b""  # or a word could pass for a format's signature
    for block in filterfalse(bytes.isascii, source.blocks()):
        lines = (line for line in block.splitlines(keepends=True) if not line.isascii())
        sample += b"".join(lines).translate(None, _CONTROLS)  # of which a few would look binary
        if len(sample) > _SAMPLE_BYTES:
            break
    return sample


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
        return f"it has NUL characters, as UTF-16 has: {_REMEDY}"
    if _INVALID in text:
        return f"it has bytes that are not valid in the file's encoding: {_REMEDY}"
    return None
