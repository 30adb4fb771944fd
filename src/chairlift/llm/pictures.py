"""Pictures as a program gives them. Only here may a text name a file, and never in a server."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from chairlift.pictures.decoding import is_pillows
from chairlift.pictures.sources import is_url

_LONGEST_PATH = 4096  # a longer text is base64


def with_local_files(message: Any) -> Any:
    """A path, bytes or a Pillow image may stand bare in a list, and then so may a text."""
    if not isinstance(message, Mapping):
        return message
    changed = dict(message)
    if isinstance(images := message.get("images"), list | tuple):
        changed["images"] = list(map(_as_path, images))
    content = message.get("content")
    parts = [content] if _is_file(content) else content
    if isinstance(parts, list):
        bare = any(map(_is_file, parts))
        changed["content"] = [_as_part(part, bare) for part in parts]
    return changed


def _is_file(part: Any) -> bool:
    return isinstance(part, bytes | PathLike) or is_pillows(part)


def _as_part(part: Any, bare: bool) -> Any:
    match part:
        case str() if bare:
            return {"type": "text", "text": part}
        case bytes() | PathLike():  # which may as well be a PDF, or text
            return {"type": "file", "file": {"file_data": part}}
        case {"type": "image"}:
            named = {key: _as_path(part[key]) for key in ("image", "path", "url") if key in part}
            return {**part, **named}
    return {"type": "image", "image": part} if is_pillows(part) else part


def _as_path(source: Any) -> Any:
    if isinstance(source, str) and len(source) < _LONGEST_PATH and not is_url(source):
        return Path(source)
    return source
