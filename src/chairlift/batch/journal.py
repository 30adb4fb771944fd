"""The file that rows are appended to, which is also the only record of what is done."""

import logging
import os
import shutil
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

from chairlift.batch.layouts import Layout, Written
from chairlift.errors import OptionError
from chairlift.files.table import Row

log = logging.getLogger("chairlift")

_SYNC_SECONDS = 5.0


class Journal:
    def __init__(self, path: Path, layout: Layout, drop_failed: bool = False) -> None:
        self.path = path
        self._layout = layout
        self._synced = time.monotonic()
        path.touch()
        self._recover()
        if drop_failed and self.failed:
            self._rewrite(keep_failed=False)
        self._file = path.open("ab", buffering=0)
        if not self._file.tell():
            self._append(layout.header)

    def has(self, line: int) -> bool:
        return line < len(self._offsets) and self._offsets[line] >= 0

    def add(self, line: int, row: bytes, failed: bool) -> None:
        self._note(line, self._append(row), failed)

    def sort(self) -> None:
        """Puts the rows into the input's order. None can be added after that."""
        if all(a < b for a, b in pairwise(offset for offset in self._offsets if offset >= 0)):
            return
        try:
            self._rewrite(keep_failed=True)
        except OSError as error:
            log.warning("every row is there, but not in the input's order: %s", error)

    def beside(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Written]]:
        """Those of the input's rows that are done, each with what was written for it."""
        with self.path.open("rb") as file:
            left = self.written
            for row in rows:
                if self.has(row.line):
                    yield row, self._layout.read(self._row_at(file, self._offsets[row.line]))
                    if not (left := left - 1):
                        return

    def close(self) -> None:
        with suppress(OSError), self._file:
            os.fsync(self._file.fileno())

    def _rewrite(self, keep_failed: bool) -> None:
        with self.path.open("rb") as source, replacing(self.path) as target:
            target.write(self._layout.header)
            for row in (self._row_at(source, at) for at in self._offsets if at >= 0):
                if keep_failed or not self._layout.read(row).failed:
                    target.write(row)
        self._recover()

    def _recover(self) -> None:
        self.written = self.failed = 0
        self._offsets = array("q")  # where each input line's row starts, or -1
        with self.path.open("r+b") as file:
            file.truncate(self._scan(file))

    def _scan(self, file: IO[bytes]) -> int:
        """Notes the whole rows, and returns where they end. What follows was torn by a crash."""
        header = self._layout.header
        if (found := file.read(len(header))) != header and header.startswith(found):
            return 0
        end = len(header)
        try:
            if found != header:
                raise ValueError
            for row in self._rows(file):
                line, failed, _ = self._layout.read(row)
                if self.has(line) or not 0 < line < 2**31:
                    raise ValueError
                self._note(line, end, failed)
                end += len(row)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise OptionError(
                f"{self.path} has been changed after its row {self.written}, so it cannot be "
                "resumed: cut it off there, or pass --overwrite to start again"
            ) from None
        return end

    def _row_at(self, file: IO[bytes], offset: int) -> bytes:
        file.seek(offset)
        return next(self._rows(file))

    def _rows(self, file: IO[bytes]) -> Iterator[bytes]:
        parts, quotes = [], 0
        for part in file:
            parts.append(part)
            quotes += part.count(b'"') * self._layout.quoted
            if part.endswith(b"\n") and not quotes % 2:
                yield b"".join(parts)
                parts = []

    def _note(self, line: int, offset: int, failed: bool) -> None:
        self._offsets.extend(array("q", [-1]) * (line + 1 - len(self._offsets)))
        self._offsets[line] = offset
        self.written += 1
        self.failed += failed

    def _append(self, data: bytes) -> int:
        offset = self._file.tell()
        try:
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise OptionError(
                f"{self.path} cannot be written ({error.strerror}). {self.written:,} rows are "
                "safe: make room and run the same command again"
            ) from None
        return offset


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A draft that takes the place of `path` in one step, once it is whole."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w+b") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
