"""`OUTPUT.job`, which says how an output was begun and holds the job's lock.

It is one JSON object: the format's stamp, and then the job's *identity*, which is all that decides
the answers. The keys are worded to fit in the message that names what has changed.
"""

import fcntl
import json
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from chairlift.errors import OptionError
from chairlift.files.formats import check_stamp, stamp
from chairlift.protocol.schemas import Object

log = logging.getLogger("chairlift")

CONVERTS = "converts dates and numbers"

_OPENING = '{\n "format": "chairlift-job"'  # of every manifest, even a torn one
# For a manifest that does not say.
_IMPLIED = {"kv_cache_dtype": "auto", "arithmetic": 1, "escaping": True, CONVERTS: False}
# A job may go on after these have changed, since nobody can change them back.
_TOLERATED = {
    "arithmetic": "by a release with other arithmetic",
    "instruction set": "on another instruction set, which changes floating-point sums",
    CONVERTS: "by a release that often garbled dates and numbers",
}


def manifest_path(output: Path) -> Path:
    return Path(f"{output}.job")


class Manifest:
    """`rows` is the file that it describes. With `fresh`, whatever is there counts for nothing."""

    def __init__(self, output: Path, rows: Path, fresh: bool = False) -> None:
        """Takes the lock, which the system lets go however this process ends."""
        self._output, self._path = output, manifest_path(output)
        self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise OptionError(f"another job is writing {output} right now") from None
        try:
            self.recorded = {} if fresh else self._read(rows)  # nothing, if the job is new
        except OptionError:
            self.close()
            raise

    def check(self, identity: Object, may_change: Collection[str] = ()) -> None:
        """Refuses to go on with rows that were made from anything else."""
        recorded = self.recorded or identity
        changed = [
            key
            for key, value in identity.items()
            if key not in _TOLERATED
            and _without(recorded.get(key), may_change) != _without(value, may_change)
            and key not in may_change
        ]
        if changed:
            raise OptionError(
                f"{self._output} was begun with another {' and '.join(changed)}: restore what "
                f"{self._path.name} records, or pass --overwrite to start again"
            )

    def begin(self, identity: Object) -> None:
        for key, cause in _TOLERATED.items():
            if key in identity and self.recorded.get(key, identity[key]) != identity[key]:
                log.warning(
                    "%s was begun %s: its rows stay, and the rest may differ from an unbroken "
                    "job's",
                    self._output,
                    cause,
                )
        if not self.recorded:
            self.record(stamp("job") | identity)
        elif news := {
            key: value
            for key, value in identity.items()
            if key not in _TOLERATED and self.recorded.get(key) != value
        }:
            self.record(news)

    def record(self, news: Object) -> None:
        """In place, since the lock is on this file, and in one write, which a kill cannot tear."""
        self.recorded = self.recorded | news
        size = os.fstat(self._file.fileno()).st_size
        text = (json.dumps(self.recorded, indent=1) + "\n").encode()
        if os.pwrite(self._file.fileno(), text.ljust(size), 0) < len(text):
            raise OptionError(f"{self._path} cannot be written: make room and run the same command")
        self._file.truncate(len(text))
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError), self._file:
            if not self._path.stat().st_size:
                self._path.unlink()

    def _read(self, rows: Path) -> Object:
        text = self._file.read().decode(errors="replace")
        begun = rows.exists() and rows.stat().st_size > 0
        if not begun and _OPENING.startswith(text[: len(_OPENING)]):
            return {}
        try:
            recorded = json.loads(text)
        except ValueError:
            raise OptionError(
                f"{rows if begun else self._path} exists and is not the output of a job: choose "
                "another name, or pass --overwrite"
            ) from None
        check_stamp(recorded, "job", self._path)
        return recorded | {key: value for key, value in _IMPLIED.items() if key not in recorded}


def _without(value: object, keys: Collection[str]) -> object:
    return {k: v for k, v in value.items() if k not in keys} if isinstance(value, dict) else value
