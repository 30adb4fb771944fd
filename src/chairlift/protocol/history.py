"""Earlier responses, for requests that name one in place of sending it again."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache
from threading import Lock
from typing import Any, Protocol

from cachetools import LRUCache

from chairlift.errors import RequestError, brief
from chairlift.files.json import to_json
from chairlift.protocol.encoding import Encoded, joined_json
from chairlift.protocol.errors import ApiError
from chairlift.protocol.schemas import Object

MAX_STORED = 1024  # responses for each key
MAX_STORED_BYTES = 64 * 2**20  # for each key
MAX_CONVERSATION = 8 * 2**20  # bytes of text that a request recalls

_INLINE_FILE = re.compile(r';base64,[^"]*')


class Store(Protocol):
    def put(self, owner: str, name: str, text: str) -> None: ...

    def get(self, owner: str, name: str) -> str | None: ...

    def delete(self, owner: str, name: str) -> None: ...


class LocalStore:
    """In memory. An owner's least recently used texts make room, and nobody else's."""

    def __init__(self) -> None:
        self._texts = defaultdict[str, LRUCache[str, str]](lambda: LRUCache(MAX_STORED_BYTES, len))
        self._lock = Lock()

    def put(self, owner: str, name: str, text: str) -> None:
        with self._lock, suppress(ValueError):  # it is larger than the whole store
            texts = self._texts[owner]
            texts[name] = text
            if len(texts) > MAX_STORED:
                texts.popitem()

    def get(self, owner: str, name: str) -> str | None:
        with self._lock:
            return self._texts[owner].get(name)

    def delete(self, owner: str, name: str) -> None:
        with self._lock:
            self._texts[owner].pop(name, None)


def item_id(kind: str, response_id: str, index: int) -> str:
    """It tells where the item is stored."""
    return f"{kind}_{response_id.removeprefix('resp_')}_{index}"


class History:
    """One request's use of the store.

    A response is kept as three lines of JSON: its output, all that led to it, and its other fields.
    """

    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner = store, owner
        self._output = cache(self._read_output)
        self._input = cache(self._read_input)
        self._recalled = self._recalled_text = 0

    def save(self, response: Object, items: Encoded) -> None:
        lines: list[Any] = [response["output"], items, response | {"output": []}]
        self._store.put(self._owner, response["id"], "\n".join(map(joined_json, lines)))

    def response(self, response_id: str) -> Object:
        output, _, fields = self._lines(response_id)
        return json.loads(fields) | {"output": json.loads(output)}

    def input(self, response_id: str) -> list[Object]:
        return json.loads(self._lines(response_id)[1])

    def delete(self, response_id: str) -> None:
        self._lines(response_id)
        self._store.delete(self._owner, response_id)

    def through(self, response_id: str) -> list[Object]:
        if not (text := self._store.get(self._owner, response_id)):
            raise _missing(response_id, "previous_response_id", "previous_response_not_found")
        output, items = map(json.loads, text.split("\n")[:2])
        return list(map(self._counted, items + output))

    def item(self, identity: Any) -> Object:
        if not (item := self.find(identity)):
            raise _missing(identity, "input", "item_not_found")
        return item

    def find(self, identity: Any) -> Object | None:
        match str(identity).split("_"):
            case ["input", response, place] if place.isdecimal() and len(place) < 9:
                for item in self._input(f"resp_{response}")[int(place) : int(place) + 1]:
                    return self._counted(item)
            case [_, response, _]:
                for item in self._output(f"resp_{response}"):
                    if item["id"] == identity:
                        return self._counted(item)
        return None

    def _lines(self, response_id: str) -> list[str]:
        if not (text := self._store.get(self._owner, response_id)):
            message = f"{brief(response_id)} is not stored for this key, or no longer"
            raise ApiError(404, message, code="response_not_found")
        return text.split("\n")

    def _read_input(self, response_id: str) -> list[Object]:
        text = self._store.get(self._owner, response_id)
        return json.loads(text.split("\n")[1]) if text else []

    def _read_output(self, response_id: str) -> list[Object]:
        text = self._store.get(self._owner, response_id)
        return json.loads(text[: text.index("\n")]) if text else []

    def _counted(self, item: Object) -> Object:
        self._recalled += len(text := to_json(item))
        self._recalled_text += len(_INLINE_FILE.sub("", text))
        if self._recalled_text > MAX_CONVERSATION or self._recalled > MAX_STORED_BYTES:
            raise RequestError(
                f"the stored items come to over {MAX_CONVERSATION >> 20} MiB, or to over "
                f"{MAX_STORED_BYTES >> 20} MiB with their files",
                param="input",
            )
        return item


def _missing(name: Any, param: str, code: str) -> RequestError:
    return RequestError(
        f"{brief(name)} is not stored for this key, or no longer: send the whole conversation",
        param=param,
        code=code,
    )
