"""The API key."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from chairlift.protocol.errors import ApiError
from chairlift.server.http import error_response

# Probes and routers carry no key, and these show nobody's text.
OPEN_PATHS = ("/", "/health", "/metrics", "/docs", "/openapi.json")


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS or self._has_key(scope):
            return await self._app(scope, receive, send)
        error = ApiError(
            401, "send the API key as `Authorization: Bearer KEY`", code="invalid_api_key"
        )
        await error_response(error)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(
            given.encode("latin-1"), self._key
        )
