"""`chairlift list`."""

import json
from typing import Any

from chairlift.checkpoint.downloads import LocalModel, downloads
from chairlift.cli.flags import Flags, Parser, add_engine, add_json, engine_value
from chairlift.cli.output import printable, size_text, table
from chairlift.config import DEFAULT_MODEL
from chairlift.errors import ChairliftError
from chairlift.loading.disk_use import packed_entries
from chairlift.loading.outlining import read_outline
from chairlift.loading.stores import model_store

_COLUMNS = ("model", "task", "parameters", "download", "packed")


def add_flags(parser: Parser) -> None:
    add_json(parser)
    add_engine(parser, ("cache_dir",))


def run(flags: Flags) -> int:
    packed = packed_entries(model_store(engine_value(flags, "cache_dir")))
    rows = {local.name: _row(local) for local in downloads()}
    for name, entries in packed.items():  # a folder or a file has only these
        rows.setdefault(name, {"model": name})["packed"] = sum(entry.bytes for entry in entries)
    if flags.json:
        print(json.dumps([*rows.values()]))
    elif not rows:
        print(f"No model is downloaded. Try `chairlift pull {DEFAULT_MODEL}`.")
    else:
        print(printable(_text([*rows.values()])))
    return 0


def _row(local: LocalModel) -> dict[str, Any]:
    row = {"model": local.name, "download": local.bytes}
    try:
        outline = read_outline(local)
    except ChairliftError as error:
        return row | {"problem": str(error)}
    return row | {"task": outline.task, "parameters": outline.parameter_size}


def _text(rows: list[dict[str, Any]]) -> str:
    shown = [
        row | {key: size_text(row[key]) for key in ("download", "packed") if key in row}
        for row in rows
    ]
    problems = [
        f"\n{row['model']} cannot run: {row['problem']}" for row in rows if "problem" in row
    ]
    return "\n".join([table(shown, {key: key for key in _COLUMNS}), *problems])
