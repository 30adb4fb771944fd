"""Finds a model's files: in a folder, in the local cache or on the hub."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from chairlift.checkpoint.hub import HUB_ID, Repository, refuse_revision
from chairlift.checkpoint.tags import models_among, supported_tags
from chairlift.errors import ModelError, brief

INDEX = "model.safetensors.index.json"
WHOLE = "model.safetensors"
_OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    INDEX,
)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}") from None
    except (OSError, UnicodeError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    """By the index and not by a glob, since a folder may hold a second copy of the weights."""
    if (folder / WHOLE).exists() or not (folder / INDEX).exists():
        return [WHOLE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(n)).name != n for n in shards.values()):
        raise ModelError(f"{folder / INDEX} must map each tensor to a file in the same folder")
    return sorted(set(shards.values()))


class Source:
    """A folder or a hub id. The config comes first, so a model we cannot run is not downloaded."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"a model is a hub id, a folder or a GGUF file, not {brief(model)}")
        self.name = os.fspath(model)
        self.folder = Path(model).expanduser()
        self.remote = False
        if self.folder.is_file():
            raise ModelError(
                f"{self.name} is a file, and not GGUF: give the folder that holds config.json"
            )
        if self.folder.is_dir():
            refuse_revision(self.name, revision)
            found = models_among(path.name for path in self.folder.glob("*.gguf"))
            if found and not (self.folder / "config.json").exists():
                raise ModelError(
                    f"{self.name} has no config.json: give a file in it, such as {found[0]}"
                )
            return
        if not re.fullmatch(HUB_ID, self.name):
            raise ModelError(f"there is no folder {brief(self.name)}, and it is not a hub id")
        self._repository = Repository(self.name, revision)
        if cached := self._cached():
            self.folder = cached
        else:
            self.remote = True
            self.folder = self._download("config.json").parent

    def fetch_rest(self) -> None:
        """File by file, since listing a repository fails behind some mirrors."""
        if not self.remote:
            return
        self._download("tokenizer.json")
        for name in _OPTIONAL:
            self._download(name, optional=True)
        for name in weight_files(self.folder):
            self._download(name)

    def _cached(self) -> Path | None:
        """The cached snapshot if it is complete. It is then used without touching the network."""
        if not (folder := self._repository.snapshot()):
            return None
        needed = ["config.json", "tokenizer.json", "tokenizer_config.json", *weight_files(folder)]
        if not all((folder / name).exists() for name in needed):
            return None
        # An optional file counts as absent only if the hub has said so, not if a download broke.
        optional = ["generation_config.json"]
        if "chat_template" not in read_json(folder / "tokenizer_config.json"):
            optional.append("chat_template.jinja")
        absent = folder.parent.with_name(".no_exist") / folder.name
        settled = all((folder / name).exists() or (absent / name).exists() for name in optional)
        return folder if settled else None

    def _download(self, name: str, optional: bool = False) -> Path:
        if found := self._repository.download(name, optional):
            return found
        if optional:
            return self.folder / name
        files = []
        with suppress(ModelError):
            files = self._repository.files()
        if tags := supported_tags(files):
            raise ModelError(
                f"{self.name} has GGUF files and no {name}: add one of the tags "
                f"{', '.join(tags)}, as in {self.name}:{tags[0]}"
            )
        raise self._repository.failure(f"its {name} could not be downloaded")
