"""The text in a message's parts, whichever API's form they have.

Text inside a wrapper is taken out. A part that holds none, such as a picture, becomes a note.
"""

import json
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

from chairlift.chat.tools.history import SYSTEM_ROLES, joined
from chairlift.errors import RequestError, brief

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
_OPAQUE = ("type", "id", "file_id", "cache_control", "signature", "fingerprint")


class PartReader:
    """Reads one message. `problem` names the first thing that it could not read."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.problem: str | None = None

    def text(self, content: Any) -> str:
        return "\n".join(map(self.part, self.parts(content)))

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
            case {"type": "input_file", "file_data": str(data)}:
                return self._file(part["type"], data, part.get("filename"))
            case {"type": "file", "file": {"file_data": str(data)} as file}:
                return self._file(part["type"], data, file.get("filename"))
            case {"type": "resource", "resource": {"text": str(text)} as resource}:  # MCP's
                return _titled(text, resource.get("uri"))
            case {"type": "text", "text": str(text)} if media := media_in(part):
                return joined(text, self.note(media[0]), gap="\n")
            case Mapping() if media := media_in(part):
                return self.note(media[0])
            case {"text": str(text)}:
                return text
            case {"type": str(kind)} if not kind.endswith("text"):
                return self.unknown(part, _no_text(kind))
        self.problem = self.problem or "has a part with no type or no text"
        match part:  # such as a tool's own value, where a part belongs
            case None | {"type": "text" | "input_text" | "output_text"}:
                return ""
        return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str)

    def note(self, kind: str, problem: str | None = None) -> str:
        self.problem = self.problem or problem or _no_text(kind)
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

    def _file(self, kind: str, data: str, *titles: Any) -> str:
        text = _file_text(data)
        return self.note(kind) if text is None else _titled(text, *titles)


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


def _file_text(data: str) -> str | None:
    """Of a file in base64 or in a data URL, if it is UTF-8 text."""
    header, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    try:
        content = b64decode(payload) if header.endswith(";base64") else unquote_to_bytes(payload)
        text = content.decode("utf-8-sig")
    except ValueError:
        return None
    is_pdf = text.startswith("%PDF") or "application/pdf" in header
    return None if is_pdf or "\0" in text else text
