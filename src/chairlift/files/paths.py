"""No command writes over a file that it reads, or finds out late that it cannot write."""

import os
from collections.abc import Iterable
from pathlib import Path

from chairlift.errors import OptionError


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """An input may be any text, such as a hub id or a list of labels."""
    taken = [Path(path) for path in inputs if path]
    for path in filter(None, outputs):
        if not path.parent.is_dir():
            raise OptionError(f"there is no folder {path.parent} for {path.name}")
        if any(_same_file(path, other) for other in taken):
            raise OptionError(f"{path} is the input, or another output: choose another name")
        taken.append(path)


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)  # a hard link too
    except OSError:  # one is not there yet, or is too long to be a name
        return os.path.realpath(one) == os.path.realpath(other)
