"""`chairlift cache`."""

import json
import time
from typing import Any

from chairlift.cli.flags import Flags, Parser, add_engine, add_json, engine_given
from chairlift.cli.output import printable, size_text, table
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
        print(printable("\n".join(_text(flags.action, folder) for folder in folders)))
    return 0


def _rows(entries: list[StoreEntry]) -> list[dict[str, Any]]:
    """The latest first. All the blocks of prefixes make one row."""
    rows: dict[object, dict[str, Any]] = {}
    for entry in reversed(entries):
        if entry.kind == "lock":
            continue
        key = entry.kind if entry.kind == "prefix" else entry.path
        if key not in rows:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
            rows[key] = {"kind": entry.kind, "model": entry.about, "bytes": 0, "last_used": used}
        rows[key]["bytes"] += entry.bytes
    return [*rows.values()]


def _text(action: str, folder: dict[str, Any]) -> str:
    heading = f"{folder['folder']}: {size_text(folder['bytes'])}"
    if action == "clear":
        return f"{heading} removed"
    if not folder["entries"]:
        return heading
    rows = [row | {"size": size_text(row["bytes"])} for row in folder["entries"]]
    columns = {"kind": "kind", "model": "model", "size": "size", "last_used": "last used"}
    return f"{heading}\n{table(rows, columns)}"
