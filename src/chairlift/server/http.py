"""JSON in and out, within limits."""

import asyncio
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from chairlift.errors import ChairliftError
from chairlift.files.json import parse_json, to_json
from chairlift.protocol.errors import ApiError

MAX_BODY = 8 * 2**20
BODY_SECONDS = 60

_HEADERS = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}


async def read_body(request: Request) -> bytes:
    too_large = ApiError(
        413, f"the body is larger than {MAX_BODY >> 20} MiB", code="body_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from None
    return bytes(body)


def decode(body: bytes) -> Any:
    try:
        return parse_json(body)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def json_response(content: Any) -> Response:
    return Response(to_json(content), media_type="application/json")


def error_response(error: ChairliftError) -> Response:
    error = ApiError.of(error)
    return Response(
        to_json(error.body), error.status, _HEADERS.get(error.status), "application/json"
    )
