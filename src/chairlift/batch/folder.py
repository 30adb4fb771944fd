"""A folder as a job's input: each file is a row, with its `name` and its `text` or `image`."""

import hashlib
import os
import secrets
from base64 import b64encode
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple, Self

from chairlift.batch.inputs import TableInput
from chairlift.batch.requests import Generation
from chairlift.batch.tasks import Task, Work
from chairlift.batch.template import Template
from chairlift.errors import OptionError, PictureError
from chairlift.files.readers import Opened
from chairlift.files.source import Source
from chairlift.files.table import Reading, Row, plain
from chairlift.files.text import TextFile, flaw
from chairlift.pictures.decoding import is_picture
from chairlift.pictures.pdf import is_pdf, pages_of
from chairlift.pictures.sources import read_file
from chairlift.protocol.schemas import Object
from chairlift.workers.pool import WorkerPool

MAX_FILES = 2**20

_NOT_THE_USERS = ("Thumbs.db", "desktop.ini", "__MACOSX")
_PICTURES = secrets.token_hex(12)  # their place in a prompt


class _File(NamedTuple):
    name: str  # within the folder
    digest: bytes = b""
    problem: str | None = None


class Folder:
    """Its files and those of its subfolders, in order of name. It stands in for a `Source`.

    Left out are hidden files, and the job's `outputs`.
    """

    kind = None
    names = columns = ["name"]  # noqa: RUF012  (a document is too long to repeat in the output)

    def __init__(self, path: str, outputs: Collection[Path]) -> None:
        self.name, self._root, self._outputs = path, Path(path), outputs
        self._files: list[_File] = []
        self._cleanup = ExitStack()
        self._workers: WorkerPool[None] | None = None
        self._list(self._root)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def __len__(self) -> int:
        return len(self._files)

    def __iter__(self) -> Iterator[Row]:
        for number, (name, _, problem) in enumerate(self._files, 1):
            yield Row(number, {"name": os.fsencode(name).decode(errors="replace")}, problem)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for name, content, _ in self._files:
            digest.update(os.fsencode(name) + b"\0" + content)
        return digest.hexdigest()

    def content(self, row: Row, encoding: str | None, sees: bool) -> str | bytes:
        """A file's text, or else its bytes if those hold pictures. Raises what is wrong with it."""
        name, digest, _ = self._files[row.line - 1]
        try:
            data = read_file(path := self._root / name)
            if hashlib.sha256(data).digest() != digest:
                raise ValueError("it has changed since the job began")
            if is_pdf(data):
                return self._pdf_text(data, sees) or data
        except PictureError as error:
            raise ValueError(f"it {error}") from None
        return data if is_picture(data) else _text_in(Source(path, content=data), encoding)

    def _pdf_text(self, data: bytes, sees: bool) -> str:
        """In a worker, since a PDF can hang its reader or crash it."""
        if not self._workers:
            self._workers = self._cleanup.enter_context(closing(WorkerPool[None](__name__)))
            self._workers.start(None)
        return self._workers.run(_text_of_pdf, data, sees)

    def _list(self, folder: Path) -> None:
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            if folder is self._root:
                raise OptionError(f"{self.name} cannot be read: {error.strerror}") from None
            return self._add(folder, problem=f"it cannot be read: {error.strerror}")
        for path in paths:
            if path.name.startswith((".", "~$")) or path.name in _NOT_THE_USERS:
                continue
            try:
                if path.is_dir() and not path.is_symlink():
                    self._list(path)
                elif Path(os.path.realpath(path)) not in self._outputs:  # resolve() fails on loops
                    self._add_file(path)
            except OSError as error:
                self._add(path, problem=f"it cannot be read: {error.strerror}")

    def _add_file(self, path: Path) -> None:
        if not path.is_file():
            return self._add(path, problem="it is not a regular file")
        with path.open("rb") as file:
            self._add(path, hashlib.file_digest(file, "sha256").digest())

    def _add(self, path: Path, digest: bytes = b"", problem: str | None = None) -> None:
        if len(self._files) == MAX_FILES:
            raise OptionError(f"{self.name} has over {MAX_FILES:,} files")
        self._files.append(_File(path.relative_to(self._root).as_posix(), digest, problem))


class FolderInput(TableInput):
    """A prompt that names only one of `text` and `image` gets whatever a file holds there."""

    def __init__(self, folder: Folder, prompt: str, reading: Reading) -> None:
        if reading.sheet is not None:
            raise OptionError(f"--sheet is for Excel workbooks, and {folder.name} is a folder")
        self._folder, self._encoding = folder, reading.encoding
        self.template = Template(prompt)
        self.template.bind(folder.name, ["name", "text", "image"])
        self._named = {"text", "image"}.intersection(map(plain, self.template.columns))
        self.table = Opened(folder, encoding=reading.encoding)
        self.count, self.columns = len(folder), folder.columns

    def _task(self, row: Row, ordinal: int, work: Work) -> Task:
        if not isinstance(work, Generation):
            return super()._task(row, ordinal, work)
        if isinstance(content := self._content(row, sees=True), str):
            prompt = self._filled(row, content, "text")
            return Task(row.line, row.values, work.request(prompt, ordinal))
        file = {"type": "file", "file": {"file_data": b64encode(content).decode()}}
        parts: list[Object] = []
        for text in self._filled(row, _PICTURES, "image").split(_PICTURES):
            parts += [{"type": "text", "text": text}, file] if text else [file]
        return Task(row.line, row.values, work.request(parts[:-1], ordinal), is_large=True)

    def _prompt(self, row: Row) -> str:
        if isinstance(content := self._content(row, sees=False), str):
            return self._filled(row, content, "text")
        raise ValueError(
            "it has no text. To label pictures, use --fields 'label:a|b' and a model that sees"
        )

    def _content(self, row: Row, sees: bool) -> str | bytes:
        return self._folder.content(row, self._encoding, sees) if self._named else ""

    def _filled(self, row: Row, content: str, column: str) -> str:
        places = self._named if len(self._named) == 1 else [column]
        cells = row.values | {"text": "", "image": ""} | dict.fromkeys(places, content)
        return self.template.fill(Row(row.line, cells))


def _text_in(source: Source, encoding: str | None) -> str:
    if source.kind:
        raise ValueError(f"it is {source.kind}, and not text, a picture or a PDF")
    text = "".join(TextFile(source, encoding).lines())
    if problem := flaw(text) or (not text.strip() and "it is empty"):
        raise ValueError(problem)
    return text


def _text_of_pdf(state: None, data: bytes, sees: bool) -> str:
    """Nothing, if its pages have to be seen, or all are scans."""
    texts, is_read = [], False
    for page in pages_of(data):
        if page.is_scan and sees:
            return ""
        texts.append(page.text)
        is_read |= not page.is_scan
    return "\n\n".join(filter(None, texts)) if is_read else ""
