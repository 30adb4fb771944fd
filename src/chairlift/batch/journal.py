"""The file that rows are appended to, which is also the only record of what is done."""

import os
import shutil
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_64

from chairlift.batch.layouts import Layout, Written
from chairlift.errors import OptionError
from chairlift.files.table import Row

_SYNC_SECONDS = 5.0
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)  # of a row that is not ours


class Journal:
    """Other programs may delete, move or save over the file at any moment, and that is an error."""

    def __init__(self, path: Path, layout: Layout, drop_failed: bool = False) -> None:
        self.path = path
        self._layout = layout
        self._synced = time.monotonic()
        self.written = self.failed = 0
        self._offsets = array("q")  # where each input line's row starts, or -1
        self._size, self._hash = 0, xxh3_64()  # of what the file should hold
        self._file = path.open("ab", buffering=0)
        try:
            self._recover()
            if not self._size:
                self._append(layout.header)
            if drop_failed and self.failed:
                self._rewrite(keep_failed=False)
        except BaseException:
            self.close()
            raise

    def __contains__(self, line: Any) -> bool:
        """Whether this line of the input is done."""
        return line < len(self._offsets) and self._offsets[line] >= 0

    def add(self, line: int, row: bytes, failed: bool) -> None:
        self._note(line, self._append(row), failed)

    def sort(self) -> None:
        """Puts the rows into the input's order."""
        if any(a > b for a, b in pairwise(offset for offset in self._offsets if offset >= 0)):
            self._rewrite(keep_failed=True)

    def beside(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Written]]:
        """Those of the input's rows that are done, each with what was written for it."""
        with self._reading() as file:
            left = self.written
            for row in rows:
                if row.line in self:
                    yield row, self._parsed(self._row_at(file, self._offsets[row.line]))
                    if not (left := left - 1):
                        return

    def verify(self) -> None:
        """That the file at `path` holds every byte that was written, and no other."""
        with self._reading() as file:
            found = xxh3_64()
            while block := file.read(2**20):
                found.update(block)
        if found.digest() != self._hash.digest():
            raise disturbed(self.path)

    def close(self) -> None:
        with suppress(OSError), self._file:
            os.fsync(self._file.fileno())

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Says what to do if the journal, or a file made from it, cannot be written."""
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError):  # its folder has gone
                raise disturbed(path) from None
            raise OptionError(
                f"{path} cannot be written ({error.strerror}). "
                f"{self.written:,} rows are safe: make room and run the same command again"
            ) from None

    def _reading(self) -> IO[bytes]:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise disturbed(self.path) from None

    def _rewrite(self, keep_failed: bool) -> None:
        offsets = array("q", [-1]) * len(self._offsets)
        size, digest = len(self._layout.header), xxh3_64(self._layout.header)
        with self.writing(self.path), self._reading() as source, replacing(self.path) as target:
            target.write(self._layout.header)
            for line, offset in enumerate(self._offsets):
                if offset < 0:
                    continue
                row = self._row_at(source, offset)
                if keep_failed or not self._parsed(row).failed:
                    offsets[line] = size
                    size += target.write(row)
                    digest.update(row)
            self.verify()
            # By the draft's name, so that it is ours whatever happens at `path`.
            appending = Path(target.name).open("ab", buffering=0)  # noqa: SIM115
            self._file.close()
            self._file = appending
        self._offsets, self._size, self._hash = offsets, size, digest
        if not keep_failed:
            self.written, self.failed = self.written - self.failed, 0

    def _recover(self) -> None:
        """Notes the whole rows, and cuts off what follows, which was torn by a crash."""
        with self._reading() as file:
            try:
                self._scan(file)
            except _UNREADABLE:
                raise OptionError(
                    f"{self.path} has been changed after its row {self.written}, so it cannot be "
                    "resumed: cut it off there, or pass --overwrite to start again"
                ) from None
        self._file.truncate(self._size)

    def _scan(self, file: IO[bytes]) -> None:
        header = self._layout.header
        if (found := file.read(len(header))) != header:
            if header.startswith(found):
                return
            raise ValueError
        self._count(header)
        for row in self._rows(file):
            line, failed, _ = self._layout.read(row)
            if not 0 < line < 2**31 or line in self:
                raise ValueError
            self._note(line, self._count(row), failed)

    def _row_at(self, file: IO[bytes], offset: int) -> bytes:
        file.seek(offset)
        return next(self._rows(file), b"")

    def _parsed(self, row: bytes) -> Written:
        try:
            return self._layout.read(row)
        except _UNREADABLE:
            raise disturbed(self.path) from None

    def _rows(self, file: IO[bytes]) -> Iterator[bytes]:
        parts, quotes = [], 0
        for part in file:
            parts.append(part)
            if self._layout.quoted:
                quotes += part.count(b'"')
            if part.endswith(b"\n") and not quotes % 2:
                yield b"".join(parts)
                parts = []

    def _note(self, line: int, offset: int, failed: bool) -> None:
        self._offsets.extend(array("q", [-1]) * (line + 1 - len(self._offsets)))
        self._offsets[line] = offset
        self.written += 1
        self.failed += failed

    def _count(self, data: bytes) -> int:
        """Adds it to what the file should hold, and returns where it starts."""
        self._hash.update(data)
        self._size += len(data)
        return self._size - len(data)

    def _append(self, data: bytes) -> int:
        with self.writing(self.path):
            named = self.path.stat()
            is_ours = os.path.samestat(named, os.fstat(self._file.fileno()))
            if not is_ours or named.st_size != self._size:
                raise disturbed(self.path)
            rest = data
            while rest:
                rest = rest[self._file.write(rest) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        return self._count(data)


def disturbed(path: Path) -> OptionError:
    return OptionError(
        f"{path} was {'changed' if path.exists() else 'moved or deleted'} while the job ran: run "
        "the same command again, which carries on from the rows that it finds there"
    )


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A draft that takes the place of `path` in one step, once it is whole."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w+b") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
