"""`chairlift pull`."""

import json
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from chairlift.checkpoint.downloads import find
from chairlift.checkpoint.gguf_source import locate
from chairlift.checkpoint.hub import Repository
from chairlift.checkpoint.names import plain_name
from chairlift.cli.flags import Flags, Parser, add_engine, engine_value
from chairlift.cli.output import printable, size_text
from chairlift.errors import ChairliftError, ModelError, OptionError
from chairlift.models.model import load_model

_REPORT_SECONDS = 0.25


def add_flags(parser: Parser) -> None:
    parser.add_argument("name", metavar="MODEL", help="owner/name, or for GGUF owner/name:TAG")
    parser.add_argument("--json", action="store_true", help="print the progress as lines of JSON")
    add_engine(parser, ("revision",))


def run(flags: Flags) -> int:
    name, revision = plain_name(flags.name), engine_value(flags, "revision")
    if flags.json:  # a program stops it so, and no part of a file is to be left
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _pull(name, revision, flags.json)
    except (ChairliftError, OSError) as error:
        if flags.json:
            print(json.dumps({"error": str(error)}))
        raise
    if not flags.json and (local := find(name, revision)):
        print(printable(f"{name} is here: {size_text(local.bytes)}"))
    return 0


def _pull(name: str, revision: str | None, as_json: bool) -> None:
    if os.path.lexists(name):
        raise OptionError(f"{name} is a local path, so there is nothing to download")
    size = locate(name, revision).bytes_to_fetch()
    cache = Repository(name.partition(":")[0], revision).cache
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    if size > free:
        raise ModelError(
            f"{name} takes {size_text(size)}, and {cache.parent} has {size_text(free)} free: "
            "make room with `chairlift rm`, or set HF_HUB_CACHE to a folder on another disk"
        )
    with _reporting(cache, size) if as_json and size else nullcontext():
        load_model(name, revision=revision)  # the hub's client draws the bars


@contextmanager
def _reporting(cache: Path, size: int) -> Iterator[None]:
    """The hub's client tells only a terminal how far it has got, so its files are watched."""
    before, ended = _bytes_in(cache), threading.Event()

    def report(done: int) -> None:
        print(json.dumps({"bytes": size, "done": min(max(done, 0), size)}), flush=True)

    def watch() -> None:
        while not ended.wait(_REPORT_SECONDS):
            report(_bytes_in(cache) - before)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
    report(size)


def _bytes_in(cache: Path) -> int:
    total = 0
    for path in cache.glob("blobs/*"):
        with suppress(FileNotFoundError):  # a part that has just been renamed
            total += path.stat().st_size
    return total
