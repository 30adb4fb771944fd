"""Finds a GGUF model's files: on disk, in the local cache or on the hub."""

import os
import re
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from chairlift.checkpoint import tags
from chairlift.checkpoint.folder import FolderSource
from chairlift.checkpoint.gguf import (
    MAGIC,
    GgufHeader,
    Opener,
    UnsupportedType,
    open_file,
    read_header,
    split_set,
)
from chairlift.checkpoint.hub import HUB_ID, Repository, refuse_revision
from chairlift.errors import ModelError, brief

TAGGED = re.compile(rf"({HUB_ID}):(\w[\w./-]*)")


def locate(
    model: str | os.PathLike[str], revision: str | None = None
) -> "FolderSource | GgufSource":
    if isinstance(model, str | os.PathLike) and _names_gguf(name := os.fspath(model)):
        return GgufSource(name, revision)
    return FolderSource(model, revision)


def _names_gguf(name: str) -> bool:
    if (path := Path(name).expanduser()).is_dir():
        return False
    if name.endswith(".gguf") or TAGGED.fullmatch(name):
        return True
    if path.is_file():  # some programs store models under their hashes
        with suppress(OSError), path.open("rb") as file:
            return file.read(4) == MAGIC
    return False


class GgufSource:
    """A file, any file of a split set, or a hub id with a tag."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.remote = name, False
        self._tag, self._listed = "", list[str]()
        path = Path(name).expanduser()
        if path.exists() or not (tagged := TAGGED.fullmatch(name)):
            refuse_revision(name, revision)
            self._paths = [path.with_name(each) for each in split_set(path.name)]
            return
        self._repository, self._tag = Repository(tagged[1], revision), tagged[2]
        snapshot = self._repository.snapshot()
        names = split_set(self._choose(cached := whole_models(snapshot)))
        self.remote = names[0] not in cached
        folder = snapshot if snapshot and not self.remote else Path()
        self._paths = [folder / each for each in names]

    def preview(self) -> GgufHeader | None:
        """The header of a model that is still on the hub, unless a mirror will not stream it."""
        with suppress(OSError, HTTPException):
            return self.header(self._repository.stream)
        return None

    def header(self, opener: Opener = open_file) -> GgufHeader:
        try:
            return read_header(self._paths, opener)
        except UnsupportedType as error:
            raise ModelError(f"{error}: {self._alternatives()}") from None

    def fetch_rest(self) -> None:
        if self.remote:
            for projector in self._projectors():  # first, since a cached model asks for no more
                self._download(projector)
            self._paths, self.remote = [self._download(path) for path in self._paths], False

    def bytes_to_fetch(self) -> int:
        """The size of the download, as far as the hub tells."""
        remote = self._paths + self._projectors() if self.remote else []
        return sum(self._repository.size_of(path.as_posix()) or 0 for path in remote)

    def _projectors(self) -> list[Path]:
        """The model's mmproj file, if the hub lists one."""
        name = tags.projector_for(self._paths[0].as_posix(), self._listing())
        return [Path(name)] if name else []

    def _listing(self) -> list[str]:
        """The repository's files, or none if the hub will not list them."""
        if self._tag and not self._listed:
            with suppress(ModelError):
                self._listed = self._repository.files()
        return self._listed

    def _download(self, path: Path) -> Path:
        if found := self._repository.download(path.as_posix()):
            return found
        raise self._repository.failure(f"its {path} could not be downloaded")

    def _choose(self, cached: list[str]) -> str:
        """A cached model is used without the network, unless the hub might have a closer match."""
        if len(found := tags.tagged(cached, self._tag)) == 1:
            return found[0]
        if self._tag.endswith(".gguf"):  # which works behind mirrors that list nothing
            return self._tag
        try:
            files = self._listed = self._repository.files()
        except ModelError:
            if not tags.mentioning(files := cached, self._tag):
                raise
        found = tags.tagged(files, self._tag) or tags.mentioning(files, self._tag)
        if len(found) == 1:
            return found[0]
        name = self._repository.name
        if found:
            raise ModelError(f"{self.name} could mean {' or '.join(found)}: give one as the tag")
        if not tags.models_among(files):
            raise ModelError(f"{name} has no GGUF model: leave out the tag")
        raise ModelError(f"{name} has no tag {brief(self._tag)}: {self._alternatives()}")

    def _alternatives(self) -> str:
        files = self._listing()
        chosen = tags.tagged(files, self._tag) or tags.mentioning(files, self._tag)
        if others := tags.supported_tags(set(tags.models_among(files)) - set(chosen)):
            return f"use one of its tags {', '.join(others)}"
        return f"use a file with a tag such as {', '.join(tags.COMMON)}"


def projector_of(model: Path) -> Path | None:
    """A model's mmproj file: in its folder, or one level up if that is named after its tag."""
    folder = model.parent
    for each in [folder, folder.parent] if tags.tag_of(model.name) == folder.name else [folder]:
        if name := tags.projector_for(model.name, [path.name for path in each.glob("*.gguf")]):
            return each / name
    return None


def whole_models(folder: Path | None) -> list[str]:
    """The first file of each GGUF model under the folder that has all its files."""
    if not folder:
        return []
    files = {
        path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf") if path.exists()
    }
    return [first for first in tags.models_among(files) if files.issuperset(split_set(first))]
