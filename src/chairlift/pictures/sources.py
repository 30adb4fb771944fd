"""A picture's bytes, from the form in which a message gives it.

Text is never taken for a path, so nothing that comes as JSON can name a file here.
"""

import os
import re
from base64 import b64decode
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from chairlift.errors import PictureError, brief

MAX_FILE_BYTES = 2**27

_URL = re.compile(r"[a-zA-Z][\w+.-]{1,20}:")
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def bytes_of(source: Any, fetches: bool = False) -> bytes:
    match source:
        case bytes() | bytearray() | memoryview():
            return bytes(source)
        case os.PathLike():
            return read_file(Path(source))
        case str() if source[:8].lower().startswith(("http://", "https://")):
            if not fetches:
                raise PictureError(
                    "is at a URL, which only a server with --fetch-images reads: send its bytes"
                )
            from chairlift.pictures.fetching import fetch

            return fetch(source)
        case str() if source.startswith("data:") or not is_url(source):
            try:
                return decoded(source)
            except ValueError:
                raise PictureError("is neither a data URL nor valid base64") from None
        case str():
            raise PictureError(f"is at {brief(source)}, where nothing is read: send its bytes")
    raise PictureError(f"is {brief(source)}: give a path, bytes, a data URL or a Pillow image")


def decoded(data: str) -> bytes:
    """Of a data URL, or of bare base64 in any of its dialects. Raises ValueError."""
    header, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    if not header.endswith(";base64"):
        return unquote_to_bytes(payload)
    payload = payload.translate(_URL_SAFE)
    return b64decode(payload + "=" * (-len(payload) % 4), validate=True)


def read_file(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PictureError(f"cannot be read from {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise PictureError(f"is over {MAX_FILE_BYTES >> 20} MiB")
    return data
