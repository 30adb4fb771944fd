"""Caches of work on a request's own text, such as compiling its schema.

Each client has its own entries, or a quick answer would tell one that another had sent the same.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_salt = ContextVar("salt", default=b"")


def for_client(salt: bytes, work: Callable[[], T]) -> T:
    token = _salt.set(salt)
    try:
        return work()
    finally:
        _salt.reset(token)


def client_salt() -> bytes:
    """For the key of a cache that is bounded in some other way."""
    return _salt.get()


def client_cache(maxsize: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Like `lru_cache`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @lru_cache(maxsize)
        def cached(_: bytes, /, *arguments: Any, **named: Any) -> T:
            return function(*arguments, **named)

        @wraps(function)
        def call(*arguments: Any, **named: Any) -> T:
            return cached(_salt.get(), *arguments, **named)

        vars(call)["cache_clear"] = cached.cache_clear
        return call

    return decorate
