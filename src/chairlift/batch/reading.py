"""How a job reads its files: as the flags say, and as it did when it began."""

import codecs
from typing import NamedTuple

from chairlift.files.formats import VERSIONS
from chairlift.files.source import WORKBOOK, Source
from chairlift.files.table import Reading
from chairlift.files.text import detect_encoding, sample_of
from chairlift.protocol.schemas import Object

_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class Reader(NamedTuple):
    given: Reading
    recorded: Object  # the job's manifest, which is empty if the job is new

    @property
    def version(self) -> int:
        return self.recorded.get("version", VERSIONS["job"])

    @property
    def former(self) -> bool:
        return self.version < 3

    def of_input(self, source: Source) -> Reading:
        encoding = self.given.encoding
        if not encoding:
            encoding = self._former_guess(source) if self.former else self.recorded.get("encoding")
        sheet = self.given.sheet
        if sheet is None and source.kind == WORKBOOK:
            sheet = self.recorded.get("sheet")
        return Reading(encoding, sheet, self.given.multiline, self.former)

    def of_companion(self, source: Source) -> Reading:
        """Labels and examples take the input's --encoding too, unless they are in Unicode."""
        encoding = self.given.encoding
        if self.former:
            encoding = self._former_guess(source)
        elif encoding and not source.kind:
            detected = detect_encoding(sample_of(source)) or ""
            encoding = detected if detected.startswith("utf") else encoding
        else:
            encoding = None
        return Reading(encoding, None, self.given.multiline, self.former)

    def _former_guess(self, source: Source) -> str | None:
        """Versions 1 and 2 did not record theirs. With no mark, it was UTF-8 or Windows-1252."""
        start = next(source.blocks(), b"")
        if source.kind or start.startswith(_MARKS) or b"\0" in start[:4]:
            return None
        unicode = "utf_8_sig" if start.startswith(codecs.BOM_UTF8) else "utf_8"
        try:  # the first block that is not ASCII decided
            block = next((block for block in source.blocks() if not block.isascii()), b"")
            codecs.getincrementaldecoder("utf_8")().decode(block)
        except UnicodeDecodeError:
            texts = codecs.iterdecode(source.blocks(), "utf_8", "ignore")
            if self.version == 2 or all(map(str.isascii, texts)):  # in 1, any UTF-8 outweighed it
                return "cp1252"
        return unicode
