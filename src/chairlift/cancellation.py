"""A thread cannot be interrupted, so long work asks now and then whether anyone waits for it."""

from collections.abc import Callable
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[Event] = ContextVar("cancelled")
_NEVER = Event()


class Cancelled(BaseException):
    """No Exception, or a handler could take it for a fault in the input, and remember that."""


def run_until(cancelled: Event, work: Callable[[], T]) -> T:
    token = _cancelled.set(cancelled)
    try:
        return work()
    finally:
        _cancelled.reset(token)


def stop_if_cancelled() -> None:
    if _cancelled.get(_NEVER).is_set():
        raise Cancelled
