"""An error with its status, and its body in OpenAI's shape, which is the usual one."""

import logging
from typing import Any

from chairlift.errors import ChairliftError, RequestError, WorkerError, log_unforeseen

log = logging.getLogger("chairlift")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(ChairliftError):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, str(self)), vars(self)

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Only a RequestError is the client's fault. The rest get 503, which clients retry."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), param=error.param, code=error.code)
        if isinstance(error, WorkerError):
            return cls(503, str(error), code="worker_lost")
        if isinstance(error, ChairliftError):
            return cls(503, str(error), code="engine_unavailable")
        return cls(503, f"the server could not answer: {_logged(error)}", code="server_error")


def openai_error(error: ApiError) -> dict[str, Any]:
    details = {"param": error.param, "code": error.code}
    return {"error": {"message": str(error), "type": error.kind, **details}}


def _logged(error: Exception) -> str:
    """Its cause, without its message, which may quote a request or name a file."""
    if not isinstance(error, OSError | MemoryError):
        return log_unforeseen(error)
    cause = getattr(error, "strerror", None) or type(error).__name__
    log.error("a request failed: %s", cause)
    return cause
