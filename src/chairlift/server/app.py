"""The routes."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from chairlift.errors import ChairliftError, brief
from chairlift.protocol import schemas
from chairlift.protocol.api import CHAT, COMPLETIONS
from chairlift.protocol.errors import ApiError
from chairlift.server.auth import RequireKey
from chairlift.server.http import decode, error_response, json_response, read_body
from chairlift.server.live import MAX_WATCHERS, feed
from chairlift.server.reply import Reply
from chairlift.server.service import Service

_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def create_app(service: Service) -> FastAPI:
    api, settings = service.api, service.settings
    app = FastAPI(
        title="chairlift",
        version=version("chairlift"),
        redoc_url=None,
        responses={"4XX": {"description": "An error in OpenAI's shape"}},
    )
    if settings.api_key:
        app.add_middleware(RequireKey, key=settings.api_key)
    if origins := settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )

    @app.exception_handler(ChairliftError)
    async def refuse(request: Request, error: ChairliftError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}"
        response = error_response(ApiError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    async def off_the_loop(handle: Callable[[Any], Any], request: Request) -> Response:
        body = await read_body(request)
        return await asyncio.to_thread(lambda: json_response(handle(decode(body))))

    @app.post(CHAT, openapi_extra=_takes(schemas.ChatBody))
    async def chat_completion(request: Request) -> Response:
        return Reply(service, CHAT, await read_body(request))

    @app.post(COMPLETIONS, openapi_extra=_takes(schemas.CompletionBody))
    async def completion(request: Request) -> Response:
        return Reply(service, COMPLETIONS, await read_body(request))

    @app.post("/tokenize", openapi_extra=_takes(schemas.TokenizeBody))
    async def tokenize(request: Request) -> Response:
        return await off_the_loop(api.tokenize, request)

    @app.post("/detokenize", openapi_extra=_takes(schemas.DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        return await off_the_loop(api.detokenize, request)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(api.tokenizer_info())

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(api.model, api.names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(api.model(name))

    @app.get("/health")
    async def health() -> Response:
        service.check_open()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        html = files("chairlift.server").joinpath("page.html").read_bytes()
        return HTMLResponse(html, headers={"Content-Security-Policy": _PAGE_POLICY})

    @app.get("/live", include_in_schema=False)
    async def live() -> Response:
        if service.watchers >= MAX_WATCHERS:
            raise ApiError(429, f"{MAX_WATCHERS} pages are watching already")
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(feed(service), headers=headers, media_type="application/x-ndjson")

    return app


def _takes(body: type[schemas.Body]) -> dict[str, Any]:
    """Documents a body that is parsed by hand, after its size has been checked."""
    content = {"application/json": {"schema": body.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}
