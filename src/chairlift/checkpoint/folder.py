"""Finds a model's files: in a folder, in the local cache or on the hub."""

import json
import logging
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from chairlift.checkpoint.hub import HUB_ID, Repository, refuse_revision
from chairlift.checkpoint.tags import models_among, supported_tags
from chairlift.errors import ModelError, brief

INDEX = "model.safetensors.index.json"
WHOLE = "model.safetensors"
_ADAPTER = "adapter_config.json"
_OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    _ADAPTER,
)
_OTHER_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors")

log = logging.getLogger("chairlift")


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


def files_needed(folder: Path) -> list[str]:
    return ["config.json", "tokenizer.json", *weight_files(folder)]


class FolderSource:
    """A folder or a hub id. The config comes first, so a model we cannot run is not downloaded."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"a model is a hub id, a folder or a GGUF file, not {brief(model)}")
        self.name = os.fspath(model)
        self.folder = Path(model).expanduser()
        self.remote = False
        self._pinned: Repository | None = None  # a cached model's commit, while the hub answers
        if self.folder.is_file():
            raise ModelError(
                f"{self.name} is a file, and not GGUF: give the folder that holds config.json"
            )
        if self.folder.is_dir():
            refuse_revision(self.name, revision)
            if not (self.folder / "config.json").exists():
                self._refuse_other_folders()
        else:
            self._find_on_hub(revision)

    def _refuse_other_folders(self) -> None:
        if found := models_among(path.name for path in self.folder.glob("*.gguf")):
            raise ModelError(
                f"{self.name} has no config.json: give a file in it, such as {found[0]}"
            )
        if (self.folder / _ADAPTER).exists():
            raise self._only_an_adapter()

    def _find_on_hub(self, revision: str | None) -> None:
        if not re.fullmatch(HUB_ID, self.name):
            raise ModelError(f"there is no folder {brief(self.name)}, and it is not a hub id")
        self._repository = Repository(self.name, revision)
        if cached := self._cached():
            self.folder, self._pinned = cached, Repository(self.name, cached.name)
            self.file("tokenizer_config.json")
            self.file("generation_config.json")
            if "chat_template" not in self.tokenizer_config:
                self.file("chat_template.jinja")
        else:
            self.remote = True
            self.folder = self._download("config.json").parent

    def fetch_rest(self) -> None:
        """File by file, since listing a repository fails behind some mirrors. Weights go last."""
        if self.remote:
            self._download("tokenizer.json")
            for name in _OPTIONAL:
                self.file(name)
            if not self._repository.download(WHOLE, optional=True):  # an index may be stale
                self._download(INDEX)
                for name in weight_files(self.folder):
                    self._download(name)
        if (self.folder / _ADAPTER).exists():
            log.warning(
                "%s also holds an adapter, which is used only if it is given as --lora NAME=%s",
                self.name,
                self.name,
            )

    def bytes_to_fetch(self) -> int:
        """The size of the weights that are not here yet, as far as the hub tells."""
        if not self.remote:
            return 0
        if (size := self._repository.size_of(WHOLE)) is not None:
            return 0 if (self.folder / WHOLE).exists() else size
        self._repository.download(INDEX, optional=True)
        missing = (name for name in weight_files(self.folder) if not (self.folder / name).exists())
        return sum(self._repository.size_of(name) or 0 for name in missing)

    def _cached(self) -> Path | None:
        """The cached snapshot, if the model can run from it."""
        if not (folder := self._repository.snapshot()):
            return None
        return folder if all((folder / name).exists() for name in files_needed(folder)) else None

    def file(self, name: str) -> Path:
        """The path of a small, optional file, which is fetched first if the hub has it."""
        path = self.folder / name
        if self.remote:
            self._repository.download(name, optional=True)
        elif self._pinned and not path.exists():
            self._complete(self._pinned, name)
        return path

    def _complete(self, commit: Repository, name: str) -> None:
        """Asks the hub once for a file that the cache lacks. Without it, answers could be wrong."""
        absent = self.folder.parent.with_name(".no_exist") / self.folder.name / name
        if absent.exists():
            return
        if (listed := commit.has(name)) is None:
            self._pinned = None
            log.warning(
                "%s is taken from the cache, and the hub does not say whether it also has a %s",
                self.name,
                name,
            )
        elif listed:
            commit.download(name)
        else:
            # The hub's client notes this too, but not for the bare 404 that mirrors give.
            with suppress(OSError):
                absent.parent.mkdir(parents=True, exist_ok=True)
                absent.touch()

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        """Parsed once, since the file can have a megabyte of added tokens."""
        return read_json(self.folder / "tokenizer_config.json", optional=True)

    def _download(self, name: str) -> Path:
        if found := self._repository.download(name, optional=name != "config.json"):
            return found
        files = []
        with suppress(ModelError):
            files = self._repository.files()
        if tags := supported_tags(files):
            raise ModelError(
                f"{self.name} has GGUF files and no {name}: add one of the tags "
                f"{', '.join(tags)}, as in {self.name}:{tags[0]}"
            )
        if name == "config.json" and self._repository.has(_ADAPTER):
            raise self._only_an_adapter()
        if name == INDEX:
            message = f"{self.name} has no {WHOLE} or index of shards on the hub"
            if other := next(filter(self._repository.has, _OTHER_WEIGHTS), None):
                message += f", only {other}: use a copy with safetensors or GGUF weights"
            raise ModelError(message)
        raise ModelError(f"{self.name} has no {name} on the hub")

    def _only_an_adapter(self) -> ModelError:
        return ModelError(
            f"{self.name} is an adapter: load its base model, with --lora NAME={self.name}"
        )
