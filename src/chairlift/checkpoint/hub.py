"""A repository on the hub at one revision, and its part of the local cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from chairlift.checkpoint.names import naming_advice
from chairlift.errors import ModelError, OptionError, brief

HUB_ID = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_TIMEOUT, _GLANCE = 30, 2  # seconds


def refuse_revision(name: str, revision: str | None) -> None:
    if revision is not None:
        raise OptionError(f"revision pins a model on the hub, and {name} is a local path")


def refuse_pointer(path: Path, start: bytes) -> None:
    """A clone without Git LFS has a pointer in place of a large file. `start` is eight bytes."""
    if start == b"version ":
        raise ModelError(f"{path} is only a Git LFS pointer: run git lfs pull, or give the hub id")


def _cause(error: BaseException) -> str:
    """The hub's client raises many kinds of error, which depend on its version and the mirror."""
    error = error.__cause__ or error  # over a 503 it writes that the connection is at fault
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def _is_404(error: BaseException | None) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return error is not None and (status == 404 or _is_404(error.__cause__))


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        if revision is not None and (
            not re.fullmatch(r"\w[\w./+@-]*", revision) or ".." in revision
        ):
            raise OptionError(
                f"revision must be a branch, a tag or a commit, not {brief(revision)}"
            )
        self.name, self.revision = name, revision

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))

    def snapshot(self) -> Path | None:
        """The folder of this revision's files in the local cache."""
        root, revision = self.cache, self.revision or "main"
        reference = root / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        return folder if commit and (folder := root / "snapshots" / commit).is_dir() else None

    def snapshots(self) -> list[Path]:
        """The revision's snapshot. With no revision, all others follow, the newest first.

        Any fetch can move `main` on to a snapshot that lacks our files.
        """
        older = [] if self.revision else [*self.cache.glob("snapshots/*/")]
        older.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
        return [*dict.fromkeys(filter(None, [self.snapshot(), *older]))]

    def files(self) -> list[str]:
        from huggingface_hub import HfApi

        try:
            return HfApi().list_repo_files(self.name, revision=self.revision)
        except Exception as error:
            raise self.failure("its files could not be listed", error) from None

    def download(self, name: str, optional: bool = False) -> Path | None:
        """None only if the hub says that it has no such file.

        Some mirrors give a bare 404, which may also mean the repository. That counts for an
        `optional` file, since the repository has then been seen.
        """
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:
            unreached = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not unreached:
                return None
            if optional and _is_404(error):
                return None
            raise self.failure(f"its {name} could not be downloaded", error) from None

    def has(self, name: str) -> bool | None:
        """None if the hub does not answer. It tries once, where a download retries for minutes."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self.name, name, revision=self.revision)
            return bool(get_hf_file_metadata(url, timeout=_GLANCE))
        except Exception as error:
            return False if _is_404(error) else None

    def size_of(self, name: str) -> int | None:
        """None if the hub has no such file, or does not say."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self.name, name, revision=self.revision)
            return get_hf_file_metadata(url, timeout=_TIMEOUT).size
        except Exception:  # the download itself will say what is wrong
            return None

    @contextmanager
    def stream(self, path: Path) -> Iterator[tuple[IO[bytes], int]]:
        """A file and its size, for reading its start. The hub's client takes only whole files."""
        from urllib.request import Request, urlopen

        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if constants.HF_HUB_OFFLINE:
            raise OSError("HF_HUB_OFFLINE is set")
        request = Request(hf_hub_url(self.name, path.as_posix(), revision=self.revision))
        for key, value in build_hf_headers().items():
            request.add_unredirected_header(key, value)  # the token is for the hub alone
        with urlopen(request, timeout=_TIMEOUT) as response:
            if response.length is None:
                raise OSError("the size is not stated")
            yield response, response.length

    def failure(self, what: str, error: Exception | None = None) -> ModelError:
        if advice := naming_advice(self.name):
            return ModelError(f"{self.name} is not a folder, and {what}: {advice}")
        named = "the name, the revision" if self.revision else "the name"
        return ModelError(
            f"{self.name} is not a folder, and {what}: check {named}, the network and, for a "
            f"gated model, HF_TOKEN ({_cause(error) if error else 'the hub has no such file'})"
        )


def cached_repositories() -> list[Repository]:
    """By their folders' names. The hub's own scan also reads every file of every data set."""
    from huggingface_hub import constants

    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    return [Repository("/".join(folder.name.split("--")[1:]), None) for folder in folders]
