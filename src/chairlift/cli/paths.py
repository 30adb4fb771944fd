"""No command writes over a file that it reads, or finds out late that it cannot write."""

import os
from collections.abc import Iterable
from pathlib import Path

from chairlift.cli.flags import Flags
from chairlift.config import from_environment
from chairlift.errors import OptionError


def check_paths(flags: Flags) -> None:
    def paths(*names: str) -> list[Path]:
        given = (getattr(flags, name) or from_environment(name) for name in names if name in flags)
        return [Path(path) for path in given if isinstance(path, str | Path)]

    read = paths("input", "file", "text", "trace", "profile", "schema", "model", "draft_model")
    read += [*paths("labels", "examples"), *getattr(flags, "records", [])]
    manifests = [Path(f"{path}.job") for path in paths("output")]
    check_outputs(paths("output", "plot", "record", "save_profile") + manifests, read)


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
