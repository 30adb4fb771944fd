"""API keys."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from chairlift.protocol.errors import ApiError
from chairlift.server.http import error_response
from chairlift.server.request_log import RequestLog
from chairlift.server.settings import Key, digest

# Probes carry no key, and these say nothing of any request.
OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[Key]) -> None:
        self._app = app
        self._names = {key.digest: key.name for key in keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        entry = RequestLog.of(scope)
        entry.key = self._holder(Headers(scope=scope))
        if entry.key or entry.path in OPEN_PATHS:
            return await self._app(scope, receive, send)
        message = "send a valid API key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        refusal = error_response(ApiError(401, message, code="invalid_api_key"), scope)
        await refusal(scope, receive, send)

    def _holder(self, headers: Headers) -> str | None:
        """The time that a look-up takes can only tell of a key's hash, which is of no use."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for given in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if name := self._names.get(digest(given.encode("latin-1"))):
                return name
        return None
