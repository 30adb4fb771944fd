"""The bytes of a user's file."""

import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from chairlift.errors import OptionError

WORKBOOK, PARQUET = "an Excel or zip file", "Parquet"
_KINDS = {
    b"PK\x03\x04": WORKBOOK,
    b"PAR1": PARQUET,
    b"\x1f\x8b": "compressed",
    b"%PDF-": "a PDF",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file",
}


class Source:
    """A file, or standard input for "-". It can be read more than once.

    With a `snapshot` folder it is read from a nameless copy there, which nobody can change.
    A caller who has read the file already passes its `content`.
    """

    def __init__(
        self, path: str | Path, snapshot: Path | None = None, content: bytes | None = None
    ) -> None:
        self.name = "standard input" if str(path) == "-" else str(path)
        try:
            self.raw = _open(path) if content is None else io.BytesIO(content)
            if snapshot or not self.raw.seekable():
                self._copy(snapshot)
        except OSError as error:
            raise OptionError(f"{self.name} cannot be read: {error.strerror}") from None
        start = next(self.blocks(), b"")
        self.kind = next((kind for mark, kind in _KINDS.items() if start.startswith(mark)), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.raw.close()

    def blocks(self) -> Iterator[bytes]:
        self.raw.seek(0)
        return iter(lambda: self.raw.read(2**18), b"")

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update(block)
        return digest.hexdigest()

    def _copy(self, folder: Path | None) -> None:
        with self.raw as original:
            before = os.fstat(original.fileno()) if original.seekable() else None
            try:
                self.raw = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                shutil.copyfileobj(original, self.raw)
                self.raw.flush()
            except OSError as error:
                raise OptionError(
                    f"{self.name} cannot be copied to {folder or tempfile.gettempdir()} "
                    f"({error.strerror}): make room and run the same command again"
                ) from None
            if before and before.st_mtime_ns != os.fstat(original.fileno()).st_mtime_ns:
                raise OptionError(f"{self.name} is being written: try again when it is saved")


def _open(path: str | Path) -> IO[bytes]:
    return sys.stdin.buffer if str(path) == "-" else Path(path).open("rb")
