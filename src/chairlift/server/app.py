"""The routes."""

from collections.abc import AsyncIterator
from importlib.metadata import version
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from chairlift.errors import ChairliftError, brief
from chairlift.files.json import to_json
from chairlift.protocol.api import ROUTES
from chairlift.protocol.errors import ApiError
from chairlift.protocol.route import Route
from chairlift.server import logs
from chairlift.server.api_reply import ApiReply
from chairlift.server.auth import RequireKey
from chairlift.server.http import error_response, json_response, read_body
from chairlift.server.live import MAX_WATCHERS, feed
from chairlift.server.openapi import describe, operation
from chairlift.server.origins import OriginCheck
from chairlift.server.request_log import RequestLog
from chairlift.server.service import Service

_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def create_app(service: Service, report: logs.Report = logs.report) -> FastAPI:
    models = service.models
    app = FastAPI(
        title="chairlift",
        version=version("chairlift"),
        openapi_url=None,
        responses={"4XX": {"description": "An error in the shape of the route's API"}},
    )
    _guard(app, service, report)
    for route in ROUTES:
        _add_route(app, service, route)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(models.tokenizer_info())

    @app.get("/v1/models", name="models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(models.describe, models.names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(models.describe(name))

    @app.get("/health")
    async def health() -> Response:
        service.check_open()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        if (client := RequestLog.of(request.scope).client) not in service.operators:
            message = f"metrics tell of every client, so {client} needs --operator {client}"
            raise ApiError(403, message, code="not_an_operator")
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(describe(app, keyed=bool(service.settings.keys)))

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="chairlift")

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        html = files("chairlift.server").joinpath("page.html").read_bytes()
        return HTMLResponse(html, headers={"Content-Security-Policy": _PAGE_POLICY})

    @app.get("/live", include_in_schema=False)
    async def live(request: Request, model: str | None = None) -> Response:
        client = RequestLog.of(request.scope).client
        if service.watchers[client] >= MAX_WATCHERS:
            message = f"{MAX_WATCHERS} live pages are open already, which is a client's limit"
            raise ApiError(429, message, code="too_many_pages")
        frames = feed(service, client, model)
        first = await anext(frames, "")  # counts this page before another can pass the check
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(_after(first, frames), 200, headers, "application/x-ndjson")

    return app


def _add_route(app: FastAPI, service: Service, route: Route) -> None:
    @app.api_route(
        route.path,
        methods=[route.method],
        name=route.name,
        include_in_schema=bool(route.name),
        openapi_extra=operation(route),
    )
    async def answer(request: Request) -> Response:
        body = await read_body(request)  # on any route, or it would pass for the client's leaving
        if not route.body:
            body = to_json({**request.query_params, **request.path_params}).encode()
        return ApiReply(service, request.scope, route, body)


def _guard(app: FastAPI, service: Service, report: logs.Report) -> None:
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

    @app.exception_handler(ChairliftError)
    @app.exception_handler(OSError)
    @app.exception_handler(MemoryError)
    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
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
