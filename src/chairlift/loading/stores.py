"""Where the caches on disk lie, and how large they may grow."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from chairlift.config import OFF
from chairlift.files.store import DiskStore

MODEL_BYTES = 64 * 2**30
PREFIX_BYTES = 16 * 2**30


def model_store(cache_dir: Path | None) -> DiskStore | None:
    """Of packed weights and costs."""
    if cache_dir == OFF:
        return None
    return DiskStore((cache_dir or user_cache_path("chairlift")).absolute(), MODEL_BYTES)


def prefix_store(prefix_cache_dir: Path) -> DiskStore:
    """In a folder of the user's own, since even a block's name can confirm a guess at a prompt."""
    folder = prefix_cache_dir.absolute() / f"prefixes-{os.geteuid()}"
    return DiskStore(folder, PREFIX_BYTES, private=True)
