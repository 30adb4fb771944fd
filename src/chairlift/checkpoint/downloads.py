"""The models that are on this machine. Nothing here uses the network."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

from chairlift.checkpoint import tags
from chairlift.checkpoint.folder import files_needed
from chairlift.checkpoint.gguf import split_set
from chairlift.checkpoint.gguf_source import TAGGED, whole_models
from chairlift.checkpoint.hub import Repository, cached_repositories
from chairlift.errors import ModelError


class LocalModel(NamedTuple):
    """Two are equal as long as no file has changed."""

    name: str
    path: Path  # a folder, or the first GGUF file
    commit: str | None  # of a download
    files: tuple[tuple[Path, int, int], ...]  # each with its size and its time of change
    beside: frozenset[Path]  # all that their folder has, such as a template

    @property
    def bytes(self) -> int:
        return sum(size for _, size, _ in self.files)


def downloads() -> list[LocalModel]:
    """Those in the hub's cache that have all their files, whichever program fetched them."""
    found = []
    for repository in cached_repositories():
        ggufs = sorted({file for each in repository.snapshots() for file in whole_models(each)})
        names = [repository.name, *(f"{repository.name}:{_tag(file, ggufs)}" for file in ggufs)]
        found += [model for name in names if (model := _downloaded(name, None))]
    return found


def find(name: str, revision: str | None = None) -> LocalModel | None:
    """A folder, a file or a download."""
    path = Path(name).expanduser()
    return _at(name, path, None) if path.exists() else _downloaded(name, revision)


def _downloaded(name: str, revision: str | None) -> LocalModel | None:
    tagged = TAGGED.fullmatch(name)
    snapshots = Repository(tagged[1] if tagged else name, revision).snapshots()
    if not tagged:
        return next(filter(None, (_at(name, each, each.name) for each in snapshots)), None)
    for matching, snapshot in product((tags.tagged, tags.mentioning), snapshots):
        if len(files := matching(whole_models(snapshot), tagged[2])) == 1:
            return _at(name, snapshot / files[0], snapshot.name)
    return None


def _at(name: str, path: Path, commit: str | None) -> LocalModel | None:
    try:
        if path.is_dir():
            paths = [path / file for file in files_needed(path)]
        else:
            paths = [path.with_name(file) for file in split_set(path.name)]
        statuses = [(each, each.stat()) for each in paths]
        beside = frozenset(paths[0].parent.iterdir())
    except (OSError, ModelError):
        return None
    files = tuple((each, status.st_size, status.st_mtime_ns) for each, status in statuses)
    return LocalModel(name, path, commit, files, beside)


def _tag(file: str, beside: list[str]) -> str:
    """Or the file's own name, where another has the same tag."""
    tag = tags.tag_of(file)
    return tag if len(tags.tagged(beside, tag)) == 1 else file
