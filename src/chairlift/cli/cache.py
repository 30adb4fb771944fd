"""`chairlift cache`."""

import json
import time
from typing import Any

from chairlift.cli.flags import Flags, Parser, add_engine, add_json, engine_given
from chairlift.cli.output import printable, table
from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.files.store import StoreEntry
from chairlift.loading.stores import model_store, prefix_store


def add_flags(parser: Parser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    add_json(parser)
    add_engine(parser, ("cache_dir", "prefix_cache_dir"))


def run(flags: Flags) -> int:
    options = EngineOptions.resolve(engine_given(flags))
    prefixes = prefix_store(options.prefix_cache_dir) if options.prefix_cache_dir else None
    if not (stores := [store for store in (model_store(options.cache_dir), prefixes) if store]):
        raise OptionError("cache_dir is off, and there is no prefix_cache_dir")
    folders = []
    for store in stores:
        entries = store.entries()
        size = sum(entry.bytes for entry in entries)
        folders.append({"folder": str(store.folder), "bytes": size, "entries": _rows(entries)})
        if flags.action == "clear":
            store.clear()
    if flags.json:
        print(json.dumps(folders))
    else:
        print(printable("\n".join(_text(flags.action, **folder) for folder in folders)))
    return 0


def _rows(entries: list[StoreEntry]) -> list[dict[str, Any]]:
    """The latest first, with all the blocks of prefixes as one."""
    rows: dict[object, dict[str, Any]] = {}
    for entry in (entry for entry in reversed(entries) if entry.kind != "lock"):
        if (key := entry.kind if entry.kind == "prefix" else entry.path) not in rows:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
            rows[key] = {"kind": entry.kind, "model": entry.about, "bytes": 0, "last_used": used}
        rows[key]["bytes"] += entry.bytes
    return [*rows.values()]


def _text(action: str, folder: Any, bytes: Any, entries: Any) -> str:
    heading = f"{folder}: {bytes / 2**20:,.0f} MiB"
    if action == "clear":
        return f"{heading} removed"
    if not entries:
        return heading
    columns = {"kind": "kind", "model": "model", "size": "MiB", "last_used": "last used"}
    return f"{heading}\n{table([row | {'size': row['bytes'] / 2**20} for row in entries], columns)}"
