"""A folder of limited size, whose entries are whole and checked or else absent.

An entry is a line of JSON, padded to a page, and then its bytes. It is written under another name
and renamed. Nothing waits for the disk, since the checksum shows what a power cut has torn.
"""

import json
import logging
import mmap
import os
import re
import shutil
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_128_hexdigest

from chairlift.files.formats import stamp

log = logging.getLogger("chairlift")

HEADER = 4096

_OURS = re.compile(r"[0-9a-f]{32}\.chairlift-(weights|costs|prefix)(\.lock|\.[0-9a-f]{16}\.part)?")
_ABANDONED = 600  # seconds without a write, after which a part's process is taken to be dead


class Damaged(OSError):
    """An entry is not what was written under its name."""


class StoreEntry(NamedTuple):
    used: float
    path: Path
    kind: str  # "part" while it is being written, and "lock" for a lock on it
    bytes: int

    @property
    def about(self) -> str:
        with suppress(OSError, ValueError, LookupError, TypeError), self.path.open("rb") as file:
            return str(json.loads(file.read(HEADER))["about"])
        return ""


class Mapped:
    """An entry's pages, which all processes that map it share, and which outlast its removal."""

    def __init__(self, path: Path, file: BinaryIO, header: Any) -> None:
        self.path, self._header = path, header
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._modified = os.fstat(self._descriptor).st_mtime_ns
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.contents = memoryview(pages)[HEADER:]
        _check(path.name, header, self.contents)

    def check(self) -> None:
        """Raises Damaged if it has been written into. It reads only a file that was touched."""
        status = os.fstat(self._descriptor)
        if status.st_size < HEADER + len(self.contents):  # reading the rest would be a SIGBUS
            raise Damaged(f"{self.path.name} was cut short")
        if status.st_mtime_ns != self._modified:
            _check(self.path.name, self._header, self.contents)
            self._modified = status.st_mtime_ns


def entry_name(kind: str, key: bytes) -> str:
    return f"{key[:16].hex()}.chairlift-{kind}"


class DiskStore:
    """Any number of processes may share it. It touches no file that it did not name."""

    def __init__(self, folder: Path, limit: int, private: bool = False) -> None:
        self.folder = folder
        self._limit = limit
        self._private = private
        self._room = 0  # bytes that may be written before the folder is measured again
        self._warned = False

    def create(self) -> None:
        self.folder.mkdir(0o700 if self._private else 0o777, parents=True, exist_ok=True)
        status = self.folder.lstat()
        if self._private and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
            raise PermissionError("it must be this user's own, and closed to all others (mode 700)")

    def entries(self) -> list[StoreEntry]:
        """The least recently used first."""
        found = []
        for path in self.folder.iterdir() if self.folder.exists() else ():
            with suppress(FileNotFoundError):
                if _OURS.fullmatch(path.name) and S_ISREG((status := path.lstat()).st_mode):
                    kind = _kind(path.name)
                    used = status.st_ctime if kind == "weights" else status.st_mtime
                    found.append(StoreEntry(used, path, kind, status.st_size))
        return sorted(found)

    def clear(self) -> None:
        for entry in self.entries():
            entry.path.unlink(missing_ok=True)

    def map(self, name: str) -> Mapped:
        with self._opened(name) as (file, header):
            return Mapped(self.folder / name, file, header)

    def read(self, name: str, into: memoryview) -> None:
        with self._opened(name) as (file, header):
            _check(name, header, into[: file.readinto(into)])  # type: ignore[attr-defined]
            if header["bytes"] != len(into):
                raise Damaged(f"{name} has another size")

    def write(self, name: str, contents: memoryview, about: str = "") -> bool:
        """The first failure is a warning, and the others are silent."""
        header = json.dumps(_header(name, contents) | {"about": about[:256]})
        part = self.folder / f"{name}.{os.urandom(8).hex()}.part"
        try:
            self.create()
            self._reserve(HEADER + len(contents))
            part.touch(0o600 if self._private else 0o666, exist_ok=False)
            with part.open("r+b") as file:
                file.write(header.ljust(HEADER - 1).encode() + b"\n")
                file.write(contents)
            if _kind(name) == "weights":  # they stay mapped, so a write would reach running engines
                with suppress(OSError):
                    part.chmod(part.stat().st_mode & 0o444)
            part.replace(self.folder / name)
        except OSError as error:
            with suppress(OSError):
                part.unlink()
            self.warn(error)
            return False
        return True

    def warn(self, error: OSError) -> None:
        if not self._warned:
            log.warning("%s cannot be used as a cache: %s", self.folder, error.strerror or error)
        self._warned = True

    @contextmanager
    def _opened(self, name: str) -> Iterator[tuple[BinaryIO, Any]]:
        """A damaged entry is removed, with a warning."""
        with (path := self.folder / name).open("rb") as file:
            with suppress(OSError):
                _mark_used(path)
            try:
                try:
                    header = json.loads(file.read(HEADER))
                except (ValueError, RecursionError):
                    raise Damaged(f"{name} has no header") from None
                yield file, header
            except Damaged:
                log.warning("%s is damaged, and will be made again", path)
                with suppress(OSError):
                    path.unlink()
                raise

    def _reserve(self, size: int) -> None:
        """Removes what was used longest ago. It never takes over half of what the disk has left."""
        if size > self._room:
            entries = self.entries()
            taken = sum(entry.bytes for entry in entries)
            limit = min(self._limit, (taken + shutil.disk_usage(self.folder).free) // 2)
            if size > self._limit:
                raise OSError(f"an entry of {size:,} bytes is over its limit of {self._limit:,}")
            if size > limit:
                raise OSError(f"its disk is too full for an entry of {size:,} bytes")
            wanted = max(size, limit // 32)
            for used, path, kind, freed in entries:
                if kind in ("part", "lock"):
                    goes = used < time.time() - _ABANDONED
                else:
                    goes = taken + wanted > limit
                if goes:
                    path.unlink(missing_ok=True)
                    taken -= freed
            self._room = wanted
        self._room -= size


def _mark_used(path: Path) -> None:
    """Weights get only a new ctime, or every engine that maps them would check them again."""
    if _kind(path.name) == "weights":
        status = path.stat()
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        os.utime(path)


def _kind(name: str) -> str:
    return name.rpartition(".")[2].removeprefix("chairlift-")


def _header(name: str, contents: memoryview) -> dict[str, Any]:
    checksum = xxh3_128_hexdigest(contents)
    return stamp(_kind(name)) | {"name": name, "bytes": len(contents), "xxh3": checksum}


def _check(name: str, header: Any, contents: memoryview) -> None:
    if not isinstance(header, dict) or header | _header(name, contents) != header:
        raise Damaged(f"{name} does not match its header")
