"""The models that are on this machine. Nothing here uses the network."""

from collections.abc import Iterable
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
    """A model's files on this machine. Two are equal as long as no file has changed."""

    name: str
    path: Path  # a folder, or the first GGUF file
    commit: str | None  # of a download
    files: tuple[tuple[Path, int, int], ...]  # each with its size and its time of change
    beside: frozenset[Path]  # all that their folder has, such as a template

    @property
    def bytes(self) -> int:
        return sum(size for _, size, _ in self.files)


def downloads() -> list[LocalModel]:
    """The models in the hub's cache that have all their files, whichever program fetched them."""
    return [model for repository in cached_repositories() for model in downloads_of(repository)]


def downloads_of(repository: Repository) -> list[LocalModel]:
    """Its safetensors model and each of its GGUF models, from the newest snapshot that has them."""
    snapshots = repository.snapshots()
    ggufs: dict[str, Path] = {}  # each file's snapshot
    for snapshot in reversed(snapshots):
        ggufs |= dict.fromkeys(whole_models(snapshot), snapshot)
    found = [_folder_model(repository.name, snapshots)]
    for file, snapshot in sorted(ggufs.items()):
        if TAGGED.fullmatch(name := f"{repository.name}:{_tag(file, ggufs)}"):
            found.append(_at(name, snapshot / file, snapshot.name))
    return [model for model in found if model]


def find(name: str, revision: str | None = None) -> LocalModel | None:
    """A folder, a file or a download."""
    if (path := Path(name).expanduser()).exists():
        return _at(name, path, None)
    if not (tagged := TAGGED.fullmatch(name)):
        return _folder_model(name, Repository(name, revision).snapshots())
    snapshots = Repository(tagged[1], revision).snapshots()
    for matching, snapshot in product((tags.tagged, tags.mentioning), snapshots):
        if len(files := matching(whole_models(snapshot), tagged[2])) == 1:
            return _at(name, snapshot / files[0], snapshot.name)
    return None


def _folder_model(name: str, snapshots: list[Path]) -> LocalModel | None:
    for snapshot in snapshots:
        if model := _at(name, snapshot, snapshot.name):
            return model
    return None


def _at(name: str, path: Path, commit: str | None) -> LocalModel | None:
    """None if any of the model's files is missing."""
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


def _tag(file: str, beside: Iterable[str]) -> str:
    """The file's tag, or its whole name if another file has the same tag."""
    tag = tags.tag_of(file)
    return tag if len(tags.tagged(beside, tag)) == 1 else file
