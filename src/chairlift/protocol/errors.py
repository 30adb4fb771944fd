"""Errors in OpenAI's shape, and in Anthropic's."""

import logging
from typing import Any

from chairlift.errors import ChairliftError, RequestError, log_unforeseen

log = logging.getLogger("chairlift")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


class ApiError(ChairliftError):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")

    @property
    def body(self) -> dict[str, Any]:
        details = {"param": self.param, "code": self.code}
        return {"error": {"message": str(self), "type": self.kind, **details}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, self.kind)
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Only a RequestError is the client's fault. The rest get 503, which clients retry."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), param=error.param, code=error.code)
        if isinstance(error, ChairliftError):
            return cls(503, str(error), code="engine_unavailable")
        return cls(503, f"the server could not answer: {_logged(error)}", code="server_error")


def _logged(error: Exception) -> str:
    """Its cause, without its message, which may quote a request or name a file."""
    if not isinstance(error, OSError | MemoryError):
        return log_unforeseen(error)
    cause = getattr(error, "strerror", None) or type(error).__name__
    log.error("a request failed: %s", cause)
    return cause
