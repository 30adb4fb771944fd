"""The text in a message's parts, whichever API's form they have.

Text inside a wrapper is taken out, and a picture goes to the gallery and leaves its mark. A part
that the model cannot take becomes a note.
"""

import json
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from chairlift.chat.gallery import Gallery
from chairlift.chat.marks import join_parts
from chairlift.chat.tools.history import SYSTEM_ROLES, joined
from chairlift.errors import PictureError, RequestError, brief
from chairlift.files.text import decoded
from chairlift.pictures.decoding import is_picture
from chairlift.pictures.pdf import Page, is_pdf, pages_of
from chairlift.pictures.sources import bytes_of

# What a note calls each type of part, so that one conversation is one prompt in every API.
_MEDIA = {
    name: medium
    for medium, names in {
        "image": "image images image_url image_embeds image_pil input_image computer_screenshot",
        "audio": "audio audio_url input_audio",
        "video": "video videos video_url input_video_reference",
        "file": "file input_file document container_upload",
    }.items()
    for name in names.split()
}
_DATA_URL = re.compile(r"data:(\w+)/[^,]{0,99};base64,")
# Under which the APIs and libraries put a picture, or what holds it.
_HOLDERS = ("image_url", "image", "image_pil", "source", "url", "data", "path")
_OPAQUE = ("type", "id", "file_id", "cache_control", "signature", "fingerprint")


class PartReader:
    """Reads one message. `problem` names the first thing that it could not read."""

    def __init__(self, where: str, gallery: Gallery | None = None) -> None:
        self.where = where
        self._gallery = gallery or Gallery()
        self._sees = bool(self._gallery.viewer.tiling)
        self.problem: str | None = None

    def text(self, content: Any) -> str:
        return join_parts(map(self.part, self.parts(content)))

    def parts(self, content: Any) -> list[Any]:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if isinstance(content, Mapping):
            return [content]
        if not isinstance(content, list):
            raise refusal(self.where, "must be text or a list of parts")
        return content

    def part(self, part: Any) -> str:
        match part:
            case {"type": "refusal", "refusal": str(text)}:
                return text
            case {"type": "search_result", "content": content}:
                return _titled(self.text(content), part.get("title"), part.get("source"))
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _titled(text, part.get("title"), part.get("context"))
            case {"type": "document", "source": {"type": "content", "content": content}}:
                return _titled(self.text(content), part.get("title"), part.get("context"))
            case {"type": "document", "source": {"type": "base64", "data": str(data)}}:
                return self._file(part["type"], data, part.get("title"), part.get("context"))
            case {"type": "document", "source": {"type": "url", "url": str(data)}}:
                return self._file(part["type"], data, part.get("title"), part.get("context"))
            case {"type": "input_file", "file_data": str(data)} | {
                "type": "input_file",
                "file_url": str(data),
            }:
                return self._file(part["type"], data, part.get("filename"))
            case {
                "type": "file",
                "file": {"file_data": str() | bytes() | PathLike() as data} as file,
            }:
                return self._file(part["type"], data, file.get("filename"))
            case {"type": "resource", "resource": {"text": str(text)} as resource}:  # MCP's
                return _titled(text, resource.get("uri"))
            case {"type": "text", "text": str(text)} if media := media_in(part):
                return joined(text, self._medium(media[0], part), gap="\n")
            case Mapping() if media := media_in(part):
                return self._medium(media[0], part)
            case {"text": str(text)}:
                return text
            case {"type": str(kind)} if not kind.endswith("text"):
                return self.unknown(part, _no_text(kind))
        self.problem = self.problem or "has a part with no type or no text"
        match part:  # such as a tool's own value, where a part belongs
            case None | {"type": "text" | "input_text" | "output_text"}:
                return ""
        return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str)

    def field(self, name: str, value: Any) -> str:
        """Of a message, beside its content. Ollama's pictures are one."""
        if not self._sees or _MEDIA[name] != "image":
            return self.note(name, f"has the field {name}")
        sources = value if isinstance(value, list | tuple) else [value]
        return join_parts(self._picture(source) for source in sources)

    def note(self, kind: str, what: str | None = None) -> str:
        what = what or f"has a part of type {brief(kind)}"
        if self._sees:
            self.problem = self.problem or f"{what}, which is not supported"
            return f"[{_MEDIA[kind]} left out: this model cannot read it]"
        why = self._gallery.viewer.why_blind
        self.problem = self.problem or joined(f"{what}, and only text is supported", why, gap=": ")
        return f"[{_MEDIA[kind]} left out: this model reads only text]"

    def unknown(self, record: Mapping[str, Any], problem: str) -> str:
        """What text there is in a type that is newer than this code."""
        self.problem = self.problem or problem
        return joined(f"[{record['type']}]", self.fields(record), gap="\n")

    def fields(self, value: Any) -> str:
        """A record of no known form, as lines of `name: value`, without ids and ciphertext."""
        match value:
            case None:
                return ""
            case str() if url := _DATA_URL.match(value):
                return self._file(url[1] if url[1] in _MEDIA else "file", value)
            case list():
                return joined(*map(self.fields, value), gap="\n")
            case {"type": str(kind)} if kind in _MEDIA:
                return self.part(value)
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                return text
            case {"type": str(kind)} if len(value) == 1:
                return kind
            case Mapping():
                names = (
                    n for n in value if n not in _OPAQUE and not str(n).startswith("encrypted")
                )
                texts = ((name, self.fields(value[name])) for name in names)
                return "\n".join(f"{name}: {text}" for name, text in texts if text)
        return str(value)

    def _medium(self, kind: str, part: Mapping[str, Any]) -> str:
        if not self._sees or _MEDIA[kind] != "image":
            return self.note(kind)
        source, detail = part, None
        while isinstance(source, Mapping):
            detail = source.get("detail", detail)
            keys = (key for key in _HOLDERS if not absent(source.get(key)))
            if not (key := next(keys, None)):
                return self.note(kind, f"has a part of type {brief(kind)} with no data or URL")
            source = source[key]
        return self._picture(source, detail)

    def _picture(self, source: Any, detail: Any = None) -> str:
        try:
            return self._gallery.add(source, detail)
        except PictureError as error:
            return self._unusable("picture", error)

    def _file(self, kind: str, source: Any, *titles: Any) -> str:
        """By what it holds, whatever it is said to be."""
        try:
            data = bytes_of(source, self._gallery.viewer.fetches)
        except PictureError as error:
            return self._unusable("file", error) if self._sees else self.note(kind)
        if is_pdf(data):
            return _titled(self._pdf(kind, data), *titles)
        if is_picture(data):
            return self._picture(data) if self._sees else self.note(kind)
        text = decoded(data)
        return self.note(kind) if text is None else _titled(text, *titles)

    def _pdf(self, kind: str, data: bytes) -> str:
        pages, is_read = [], False
        try:
            for page in pages_of(data):
                is_read |= self._sees or not page.is_scan
                pages.append(self._page(page))
        except PictureError as error:
            return self._unusable("PDF", error)
        if not is_read:
            return self.note(kind, f"has a part of type {brief(kind)} with a PDF that has no text")
        return joined(*pages)

    def _page(self, page: Page) -> str:
        if not page.is_scan:
            return page.text
        if self._sees:
            return self._gallery.add(page.draw())
        return f"{page.text}\n[a scanned page is left out]".lstrip()

    def _unusable(self, what: str, error: PictureError) -> str:
        self.problem = self.problem or f"has a {what} that {error}"
        return f"[a {what} is left out: it cannot be read]"


def refuse_unread(messages: Sequence[tuple[str, PartReader | None]]) -> None:
    """Refuses a conversation, given as each message's role and reader, that asks about a picture.

    Clients send their history again at each turn, even what was refused. So a note has to do for
    all but the last thing that the user said, and the instructions of a first turn. It also does
    for what comes straight after a tool's result, since that is where clients put its pictures.
    """
    spoken = [(role, reader) for role, reader in messages if role not in SYSTEM_ROLES]
    while spoken and spoken[-1][0] == "assistant":  # which the answer is to continue
        spoken.pop()
    roles, asking = [role for role, _ in spoken], []
    if "assistant" not in roles:
        asking += [reader for role, reader in messages if role in SYSTEM_ROLES]
    if roles[-1:] == ["user"] and roles[-2:-1] != ["tool"]:
        asking.append(spoken[-1][1])
    for reader in asking:
        if reader and reader.problem:
            raise refusal(reader.where, reader.problem)


def media_in(part: Mapping[str, Any]) -> list[str]:
    """What a part or a message holds besides text, going by its type or its fields."""
    names = (part.get("type"), *(key for key, value in part.items() if not absent(value)))
    return [name for name in names if isinstance(name, str) and name in _MEDIA]


def absent(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)


def refusal(where: str, problem: str) -> RequestError:
    return RequestError(f"{where} {problem}", param=where.partition("[")[0])


def _no_text(kind: str) -> str:
    return f"has a part of type {brief(kind)}, and only text is supported"


def _titled(text: str, *titles: Any) -> str:
    return joined(*(title for title in titles if isinstance(title, str)), text, gap="\n")
