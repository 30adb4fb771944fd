"""The output file, which is also the only record of what is done. A manifest beside it says how."""

import fcntl
import json
import logging
import os
import shutil
import time
from array import array
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from chairlift.batch.layouts import Layout
from chairlift.errors import OptionError
from chairlift.files.formats import check_stamp, stamp
from chairlift.protocol.schemas import Object

log = logging.getLogger("chairlift")

_SYNC_SECONDS = 5.0
_OPENING = '{\n "format": "chairlift-job"'  # of every manifest, even a torn one
_IMPLIED = {"kv_cache_dtype": "auto", "arithmetic": 1}  # by a manifest that does not say


class Journal:
    def __init__(self, path: Path, layout: Layout) -> None:
        """Takes the lock, which the system lets go however this process ends."""
        self.path = path = path.resolve()
        self.written = self.failed = 0
        self._layout = layout
        self._file: IO[bytes] | None = None
        self._offsets = array("q")  # where each input line's row starts, or -1
        self._synced = time.monotonic()
        if path.exists() and not path.is_file():
            raise OptionError(f"{path} is not a regular file, so a job could not resume from it")
        self._manifest_path = path.with_name(path.name + ".job")
        self._manifest = self._manifest_path.open("a+", errors="replace")
        try:
            fcntl.flock(self._manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._manifest.close()
            raise OptionError(f"another job is writing {path} right now") from None

    @cached_property
    def recorded(self) -> Object:
        """What the output was begun with: nothing, if it is new."""
        self._manifest.seek(0)
        text = self._manifest.read()
        if not self._begun and _OPENING.startswith(text[: len(_OPENING)]):
            return {}
        try:
            recorded = json.loads(text)
        except ValueError:
            raise OptionError(
                f"{self.path if self._begun else self._manifest_path} exists and is not the "
                "output of a job: choose another name"
            ) from None
        check_stamp(recorded, "job", self._manifest_path)
        return _IMPLIED | recorded

    def check(self, identity: Object) -> None:
        """Refuses to go on with rows that were made from anything else."""
        recorded = self.recorded or identity
        changed = [key for key in identity if recorded.get(key) != identity[key]]
        if changed == ["arithmetic"]:
            log.warning(
                "%s was begun by a release with other arithmetic: its rows stay, and the rest may "
                "differ slightly from what that release would have given",
                self.path,
            )
        elif changed := [key for key in changed if key != "arithmetic"]:
            raise OptionError(
                f"{self.path} was begun with another {' and '.join(changed)}: restore what "
                f"{self._manifest_path.name} records, or delete the output to start again"
            )

    def open(self, identity: Object) -> None:
        self.check(identity)
        if not self._begun:
            self._manifest.truncate(0)
            print(json.dumps(stamp("job") | identity, indent=1), file=self._manifest, flush=True)
            os.fsync(self._manifest.fileno())
        self.path.touch()
        with self.path.open("r+b") as file:
            file.truncate(self._recover(file))
        self._file = self.path.open("ab", buffering=0)
        if not self._file.tell():
            self._append(self._layout.header)

    def has(self, line: int) -> bool:
        return line < len(self._offsets) and self._offsets[line] >= 0

    def add(self, line: int, row: bytes, failed: bool) -> None:
        self._note(line, self._append(row), failed)

    def sort(self) -> None:
        """Puts a finished output into the input's order, by replacing it in one step."""
        order = array("q", (offset for offset in self._offsets if offset >= 0))
        if all(order[i] < order[i + 1] for i in range(len(order) - 1)):
            return
        draft = self.path.with_name(f".{self.path.name}.sorting")
        try:
            with self.path.open("rb") as source, draft.open("wb") as target:
                shutil.copymode(self.path, draft)
                target.write(self._layout.header)
                for offset in order:
                    source.seek(offset)
                    target.write(next(self._rows(source)))
                target.flush()
                os.fsync(target.fileno())
            draft.replace(self.path)
        except OSError as error:
            log.warning("every row is there, but not in the input's order: %s", error)
        finally:
            draft.unlink(missing_ok=True)

    def close(self) -> None:
        if self._file:
            with suppress(OSError), self._file:
                os.fsync(self._file.fileno())
        if not self._manifest_path.stat().st_size:
            self._manifest_path.unlink()
        with suppress(OSError):
            self._manifest.close()

    @property
    def _begun(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def _recover(self, file: IO[bytes]) -> int:
        """Notes the whole rows, and returns where they end. What follows was torn by a crash."""
        header = self._layout.header
        if (found := file.read(len(header))) != header and header.startswith(found):
            return 0
        end = len(header)
        try:
            if found != header:
                raise ValueError
            for row in self._rows(file):
                line, failed = self._layout.read(row)
                if self.has(line) or not 0 < line < 2**31:
                    raise ValueError
                self._note(line, end, failed)
                end += len(row)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise OptionError(
                f"{self.path} has been changed after its row {self.written}, so it cannot be "
                "resumed: cut it off there, or delete it to start again"
            ) from None
        return end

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
        assert self._file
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
