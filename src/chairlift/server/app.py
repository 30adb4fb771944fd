"""The routes."""

from collections.abc import AsyncIterator
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from chairlift.errors import ChairliftError, brief
from chairlift.files.json import to_json
from chairlift.protocol.api import ROUTES
from chairlift.protocol.errors import ApiError
from chairlift.protocol.route import Route
from chairlift.server import logs, openapi
from chairlift.server.api_reply import ApiReply
from chairlift.server.auth import RequireKey
from chairlift.server.http import error_response, json_response, read_body
from chairlift.server.live import MAX_WATCHERS, feed
from chairlift.server.origins import OriginCheck
from chairlift.server.page import page_html
from chairlift.server.request_log import RequestLog
from chairlift.server.service import Service

_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def create_app(service: Service, report: logs.Report = logs.report) -> Starlette:
    async def list_models(request: Request) -> Response:
        await service.look_for_models()
        listed = [*map(service.models.describe, service.models.names)]
        return json_response({"object": "list", "data": listed})

    async def model(request: Request) -> Response:
        await service.look_for_models()
        return json_response(service.models.describe(request.path_params["name"]))

    async def health(request: Request) -> Response:
        service.check_open()
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        if (client := RequestLog.of(request.scope).client) not in service.operators:
            message = f"metrics tell of every client, so {client} needs --operator {client}"
            raise ApiError(403, message, code="not_an_operator")
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def description(request: Request) -> Response:
        operations = [(r.path, r.method, r.name, r.body) for r in ROUTES if r.name]
        operations += [(path, "GET", own.__name__, None) for path, own in documented.items()]
        return json_response(openapi.describe(operations, keyed=bool(service.settings.keys)))

    async def docs(request: Request) -> Response:
        return HTMLResponse(openapi.PAGE)

    async def page(request: Request) -> Response:
        return HTMLResponse(page_html(), headers={"Content-Security-Policy": _PAGE_POLICY})

    async def live(request: Request) -> Response:
        client = RequestLog.of(request.scope).client
        if service.watchers[client] >= MAX_WATCHERS:
            message = f"{MAX_WATCHERS} live pages are open already, which is a client's limit"
            raise ApiError(429, message, code="too_many_pages")
        frames = feed(service, client, request.query_params.get("model"))
        first = await anext(frames, "")  # counts this page before another can pass the check
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(_after(first, frames), 200, headers, "application/x-ndjson")

    documented = {
        "/v1/models": list_models,
        "/v1/models/{name:path}": model,
        "/health": health,
        "/metrics": metrics,
    }
    others = {"/openapi.json": description, "/docs": docs, "/": page, "/live": live}
    app = Starlette()
    for route in ROUTES:
        app.add_route(route.path, partial(_answer, service, route), [route.method])
    for path, handler in (documented | others).items():
        app.add_route(path, handler)
    _guard(app, service, report)
    return app


async def _answer(service: Service, route: Route, request: Request) -> Response:
    # Even a route with no body reads it. Reply takes any later message for a disconnect.
    body = await read_body(request, service.unread)
    if not route.body:
        body = to_json({**request.query_params, **request.path_params}).encode()
    return ApiReply(service, request.scope, route, body)


def _guard(app: Starlette, service: Service, report: logs.Report) -> None:
    """A request meets the middleware in the reverse of this order."""
    settings = service.settings
    if settings.keys:
        app.add_middleware(RequireKey, keys=settings.keys)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    if not settings.keys:
        app.add_middleware(OriginCheck, settings=settings)
    app.add_middleware(
        logs.LogRequests,
        count=service.metrics.count,
        report=report if settings.log_requests else None,
    )
    if settings.root_path:
        app.add_middleware(_under, root_path=settings.root_path)
    for kind in (ChairliftError, OSError, MemoryError, HTTPException):
        app.add_exception_handler(kind, _refuse)


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(error, request.scope)
    message = f"{error.detail}: {request.method} {brief(request.scope['path'])}"
    response = error_response(ApiError(error.status_code, message), request.scope)
    response.headers.update(error.headers or {})
    return response


def _under(app: ASGIApp, root_path: str) -> ASGIApp:
    """Routes then match with the prefix and without it."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        path = f"{root_path}/" if scope.get("path") == root_path else scope.get("path")
        await app({**scope, "root_path": root_path, "path": path}, receive, send)

    return call


async def _after(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    async for item in rest:
        yield item
