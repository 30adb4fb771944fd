"""`chairlift rm`."""

import sys

from chairlift.checkpoint.names import naming_advice, plain_name
from chairlift.checkpoint.tags import usual_spelling
from chairlift.cli.flags import Flags, Parser, add_engine, engine_value
from chairlift.cli.output import printable, size_text
from chairlift.errors import OptionError, brief
from chairlift.loading.disk_use import Removal, packed_entries, removal_of
from chairlift.loading.stores import model_store


def add_flags(parser: Parser) -> None:
    parser.add_argument("name", metavar="MODEL", help="as `chairlift list` shows it")
    parser.add_argument("-y", "--yes", action="store_true", help="delete a download without asking")
    add_engine(parser, ("cache_dir",))


def run(flags: Flags) -> int:
    """A model's own folder or file is never touched."""
    name = plain_name(flags.name)
    by_model = packed_entries(model_store(engine_value(flags, "cache_dir")))
    packed = []
    for model, entries in by_model.items():
        if name in (model, model.partition(":")[0]) or _same_tag(name, model):
            packed += entries
    download = removal_of(name)
    if not (download or packed):
        advice = naming_advice(name) or "`chairlift list` shows what is"
        raise OptionError(f"{brief(name)} is not here: {advice}")
    if download and not (flags.yes or _confirmed(download)):
        raise OptionError("nothing was removed: answer y, or pass --yes")
    for entry in packed:
        entry.path.unlink(missing_ok=True)
    freed = sum(entry.bytes for entry in packed)
    if download:
        download.execute()
        freed += download.bytes
    print(printable(f"{name}: {size_text(freed)} removed"))
    return 0


def _confirmed(download: Removal) -> bool:
    question = (
        f"Delete {', '.join(download.models)} ({size_text(download.bytes)}) from Hugging Face's "
        "cache? Other programs that use it would have to download it again. [y/N] "
    )
    print(printable(question), end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _same_tag(name: str, other: str) -> bool:
    return ":" in name and usual_spelling(name) == usual_spelling(other)
