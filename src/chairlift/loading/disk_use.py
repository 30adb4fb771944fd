"""What a model takes on disk: its download in the hub's cache, and its packed weights in ours."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from chairlift.checkpoint.downloads import downloads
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
    """Of a repository's whole download, or with a tag of that model's files alone."""
    from huggingface_hub import constants, scan_cache_dir

    repository, colon, _ = name.partition(":")
    if Path(name).exists() or not Path(constants.HF_HUB_CACHE).is_dir():
        return None
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    repo = next((r for r in cache.repos if (r.repo_type, r.repo_id) == ("model", repository)), None)
    if not repo:
        return None
    models = [each for each in downloads() if each.name.partition(":")[0] == repository]
    if not colon:
        alone = replace(cache, repos=frozenset([repo]))  # a copy of a repository has its commits
        strategy = alone.delete_revisions(*(each.commit_hash for each in repo.revisions))
        return Removal(
            repo.size_on_disk, [each.name for each in models] or [name], strategy.execute
        )
    if not (local := next((each for each in models if each.name.lower() == name.lower()), None)):
        return None
    own = [path for path, _, _ in local.files]
    if models == [local]:  # the last to use the vision tower
        own += repo.repo_path.glob("snapshots/**/*mmproj*.gguf")
    links = {path.parent.resolve() / path.name for path in own}
    files = (file for each in cache.repos for revision in each.revisions for file in revision.files)
    in_use = {file.blob_path for file in files if file.file_path not in links}
    blobs = {link.resolve() for link in links} - in_use
    return Removal(
        sum(link.stat().st_size for link in links), [local.name], partial(_unlink, links | blobs)
    )


def _unlink(paths: set[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
