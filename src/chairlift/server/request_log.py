"""What is known of one request, for the log and the metrics. None of it is the client's text."""

import re
import secrets
from dataclasses import dataclass
from typing import Self

from starlette.datastructures import Headers
from starlette.types import Scope

from chairlift.protocol.errors import ApiError

CLIENT_LEFT = 499  # as nginx has it

_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_SLOT = "chairlift.request_log"


@dataclass(kw_only=True)
class RequestLog:
    """Times are seconds. A stream that fails has the status of its error."""

    id: str
    method: str
    path: str  # below the root path
    status: int | None = None
    key: str | None = None
    model: str | None = None
    error: str | None = None
    param: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    queued: float | None = None
    first_token: float | None = None
    seconds: float | None = None

    @classmethod
    def begin(cls, scope: Scope) -> Self:
        given = Headers(scope=scope).get("x-request-id", "")
        identity = given if _REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        path, root = scope["path"], scope.get("root_path", "").rstrip("/")
        below = path.removeprefix(root) if path.startswith(f"{root}/") else path
        scope[_SLOT] = entry = cls(id=identity, method=scope["method"], path=below)
        return entry

    @staticmethod
    def of(scope: Scope) -> "RequestLog":
        return scope[_SLOT]

    @property
    def client(self) -> str:
        """Who is asking, on a route that needs a key."""
        assert self.key
        return self.key

    def fail(self, error: ApiError) -> None:
        """Not with its message, which may quote the request."""
        self.status, self.error, self.param = error.status, error.code or error.kind, error.param
