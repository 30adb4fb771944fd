"""With no key, what keeps web pages from using the server through a visitor's browser."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from chairlift.errors import brief
from chairlift.protocol.errors import ApiError
from chairlift.server.http import error_response
from chairlift.server.keys import is_loopback
from chairlift.server.request_log import RequestLog
from chairlift.server.settings import ANONYMOUS, Settings

_FROM_A_PROXY = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class OriginCheck:
    """A page can post across origins, or point its own name at loopback. Either shows."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._origins = set(settings.allowed_origins)
        self._hosts = {_hostname(host) for host in (settings.host, *settings.allowed_hosts)}
        self._any_host = "*" in settings.allowed_hosts or not is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            RequestLog.of(scope).key = ANONYMOUS
            if problem := self._problem(Headers(scope=scope)):
                return await error_response(problem, scope)(scope, receive, send)
        await self._app(scope, receive, send)

    def _problem(self, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        known = self._any_host or self._is_own(_hostname(host))
        if not (known or any(name in headers for name in _FROM_A_PROXY)):
            return _refusal("host", host)
        if origin is None or self._origins & {origin, "*"}:
            return None
        # A page can forge a proxy's headers. It cannot forge these, nor rebind a name under TLS.
        is_ours = origin == f"https://{host}" or (known and origin == f"http://{host}")
        if is_ours or headers.get("sec-fetch-site") == "same-origin":
            return None
        return _refusal("origin", origin)

    def _is_own(self, name: str) -> bool:
        """Nobody else can make an address, or a name under localhost, lead here."""
        try:
            return bool(ipaddress.ip_address(name))
        except ValueError:
            return name in self._hosts or name.rpartition(".")[2] == "localhost"


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or host
    except ValueError:
        return host


def _refusal(header: str, value: str) -> ApiError:
    remedy = f"name it in --allowed-{header}s, or set --api-key"
    message = f"the {header} {brief(value)} may not use this server: {remedy}"
    return ApiError(403, message, code=f"{header}_not_allowed")
