"""API keys."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from chairlift.protocol.errors import ApiError
from chairlift.server.http import error_response
from chairlift.server.settings import Key
from chairlift.server.visit import Visit

# Probes and routers carry no key, and these show nobody's text.
OPEN_PATHS = ("/", "/health", "/metrics", "/docs", "/openapi.json")


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[Key]) -> None:
        self._app = app
        self._secrets = [(key.name, key.secret.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        visit = Visit.of(scope)
        visit.key = self._holder(Headers(scope=scope))
        if visit.key or visit.path in OPEN_PATHS:
            return await self._app(scope, receive, send)
        message = "send a valid API key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        refusal = error_response(ApiError(401, message, code="invalid_api_key"), scope)
        await refusal(scope, receive, send)

    def _holder(self, headers: Headers) -> str | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for given in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for name, secret in self._secrets:
                if hmac.compare_digest(given.encode("latin-1"), secret):
                    return name
        return None
