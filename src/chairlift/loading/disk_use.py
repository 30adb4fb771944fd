"""What a model takes on disk: its download in the hub's cache, and its packed weights in ours."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from chairlift.checkpoint.downloads import find
from chairlift.files.store import DiskStore, StoreEntry


class Removal(NamedTuple):
    bytes: int
    folder: Path
    execute: Callable[[], None]


def packed_entries(store: DiskStore | None) -> dict[str, list[StoreEntry]]:
    """The weights and costs of each model, by the name that it was started with."""
    entries = defaultdict(list)
    for entry in store.entries() if store else ():
        if entry.kind in ("weights", "costs") and (about := entry.about):
            entries[about.rsplit(", ", 2)[0]].append(entry)
    return entries


def removal_of(name: str) -> Removal | None:
    """Of a repository's whole download, or with a tag of that model's files alone."""
    from huggingface_hub import constants, scan_cache_dir

    repository, _, tag = name.partition(":")
    if not Path(constants.HF_HUB_CACHE).is_dir():
        return None
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    repo = next((r for r in cache.repos if (r.repo_type, r.repo_id) == ("model", repository)), None)
    if not repo:
        return None
    if not tag:
        alone = replace(cache, repos=frozenset([repo]))  # a copy of a repository has its commits
        strategy = alone.delete_revisions(*(each.commit_hash for each in repo.revisions))
        return Removal(repo.size_on_disk, repo.repo_path, strategy.execute)
    if Path(name).exists() or not (local := find(name)):
        return None
    links = {path.parent.resolve() / path.name for path, _, _ in local.files}
    files = (file for each in cache.repos for revision in each.revisions for file in revision.files)
    in_use = {file.blob_path for file in files if file.file_path not in links}
    blobs = {link.resolve() for link in links} - in_use
    return Removal(local.bytes, repo.repo_path, partial(_unlink, links | blobs))


def _unlink(paths: set[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
