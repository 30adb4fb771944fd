"""What a model takes on disk: its download in the hub's cache, and its packed weights in ours."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from chairlift.checkpoint.downloads import LocalModel, downloads_of
from chairlift.checkpoint.gguf import split_set
from chairlift.checkpoint.gguf_source import projector_of, whole_models
from chairlift.checkpoint.hub import Repository
from chairlift.files.store import DiskStore, StoreEntry


class Removal(NamedTuple):
    bytes: int
    models: list[str]
    execute: Callable[[], None]


def packed_entries(store: DiskStore | None) -> dict[str, list[StoreEntry]]:
    """The weights and costs of each model, by the name that it was started with."""
    entries = defaultdict(list)
    for entry in store.entries() if store else ():
        if entry.kind in ("weights", "costs") and (about := entry.about):
            entries[about.rsplit(", ", 2)[0]].append(entry)
    return entries


def removal_of(name: str) -> Removal | None:
    """How to remove a download: a whole repository, or only the files of `owner/name:TAG`."""
    from huggingface_hub import constants, scan_cache_dir

    repo_id, colon, _ = name.partition(":")
    if Path(name).exists() or not Path(constants.HF_HUB_CACHE).is_dir():
        return None
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    repo = next((r for r in cache.repos if (r.repo_type, r.repo_id) == ("model", repo_id)), None)
    if not repo:
        return None
    models = downloads_of(repository := Repository(repo_id, None))
    if not colon:
        alone = replace(cache, repos=frozenset([repo]))  # a copy of a repository has its commits
        strategy = alone.delete_revisions(*(each.commit_hash for each in repo.revisions))
        return Removal(
            repo.size_on_disk, [each.name for each in models] or [name], strategy.execute
        )
    if not (local := next((each for each in models if each.name.lower() == name.lower()), None)):
        return None
    links = {path.parent.resolve() / path.name for path in _gguf_files(local, repository)}
    files = (file for each in cache.repos for revision in each.revisions for file in revision.files)
    in_use = {file.blob_path for file in files if file.file_path not in links}
    blobs = {link.resolve() for link in links} - in_use
    size = sum(blob.stat().st_size for blob in blobs)
    return Removal(size, [local.name], partial(_unlink, links | blobs))


def _gguf_files(local: LocalModel, repository: Repository) -> set[Path]:
    """The model's files in every snapshot, and any vision tower that no other model uses."""
    first = local.path.relative_to(repository.cache / "snapshots" / str(local.commit))
    snapshots = repository.snapshots()
    models = {snapshot / file for snapshot in snapshots for file in whole_models(snapshot)}
    going = models & {snapshot / first for snapshot in snapshots}
    files = {path.with_name(part) for path in going for part in split_set(path.name)}
    if going == models:
        return files | set(repository.cache.glob("snapshots/**/*mmproj*.gguf"))
    towers = set(map(projector_of, going)) - set(map(projector_of, models - going))
    return files | {tower for tower in towers if tower}


def _unlink(paths: set[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
