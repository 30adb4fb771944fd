"""The keys under one prefix of a file's metadata, handed out by name and type."""

from collections.abc import Mapping
from typing import Any, TypeVar

from chairlift.errors import ModelError, brief

T = TypeVar("T")

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class Keys:
    """A key without a default has to be there."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix = f"{prefix}."
        self._values = {
            k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)
        }
        self.unread = dict(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._take(key, default)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.refusal(key, _KINDS[kind])
        return value

    def array(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values = self._take(key, None)
        # The items of a stored array all have one type.
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise self.refusal(key, f"an array, with each item {_KINDS[kind]}")
        if length is not None and len(values) != length:
            raise ModelError(f"{self.prefix}{key} has {len(values):,} items, not {length:,}")
        return values

    def refusal(self, key: str, expected: str) -> ModelError:
        found = brief(self._values[key]) if key in self else "left out"
        return ModelError(f"{self.prefix}{key} must be {expected}, not {found}")

    def _take(self, key: str, default: Any) -> Any:
        self.unread.pop(key, None)
        if (value := self._values.get(key, default)) is None:
            raise ModelError(f"the metadata has no {self.prefix}{key}")
        return value
