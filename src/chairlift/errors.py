"""The errors that a user can cause or has to know about. Each message is one line."""

import logging
import reprlib
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class ChairliftError(Exception):
    """The base of every error below."""


class OptionError(ChairliftError, ValueError):
    """An option or an input file cannot be used."""


class ModelError(ChairliftError):
    """The model cannot be found, read or run here."""


class EngineError(ChairliftError, RuntimeError):
    """The engine has closed or failed."""


class WorkerError(ChairliftError):
    """The process that was preparing a request could not finish it."""


class RequestError(ChairliftError, ValueError):
    """One request is at fault. `index` is its place among the prompts, `param` the field."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        index: int | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.index = index


class PictureError(RequestError):
    """A picture or a PDF cannot be used. The message goes on from its name: "is damaged"."""


class ContextError(RequestError):
    """A prompt is too long. Where it is far too long, `tokens` is an estimate."""

    def __init__(self, message: str, tokens: int = 0) -> None:
        super().__init__(message, param="prompt", code="context_length_exceeded")
        self.tokens = tokens


@contextmanager
def blaming(what: str, index: int) -> Iterator[None]:
    """A RequestError inside it says which of a caller's items is at fault."""
    try:
        yield
    except RequestError as error:
        error.index, error.args = index, (f"{what} {index}: {error}",)
        raise


def log_unforeseen(error: BaseException) -> str:
    """Logs where a bug struck, and gives its kind. Its message may quote a request, so it goes."""
    frames, kind = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__
    message = "a request failed\nTraceback (most recent call last):\n%s%s"
    logging.getLogger("chairlift").error(message, frames, kind)
    return kind


def brief(value: object) -> str:
    """A value as a message may quote it: short, on one line and safe to print."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    shortener = reprlib.Repr()
    shortener.maxstring = 80
    return shortener.repr(value)
