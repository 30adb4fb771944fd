"""Bodies in, within limits, and small replies out."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from chairlift.files.json import to_json
from chairlift.protocol.api import error_body
from chairlift.protocol.errors import ApiError
from chairlift.server.queue import Queue
from chairlift.server.request_log import CLIENT_LEFT, RequestLog

MAX_BODY = 96 * 2**20  # ten photos from a phone, in base64
BODY_SECONDS = 60

_SMALL_BODY = 8 * 2**20
_HEADERS = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}


async def read_body(request: Request, room: Queue) -> bytes:
    """A large one takes `room` while it arrives, or many at once could fill the memory."""
    too_large = ApiError(
        413, f"the body is larger than {MAX_BODY >> 20} MiB", code="body_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    client, parts, size = RequestLog.of(request.scope).client, [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS), AsyncExitStack() as held:
            async for part in request.stream():
                parts.append(part)
                if (size := size + len(part)) > MAX_BODY:
                    raise too_large
                if size > _SMALL_BODY:
                    held.enter_context(room.reserve(client, len(part)))
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "the client has left") from None
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from None
    return b"".join(parts)


def json_response(content: Any) -> Response:
    return Response(to_json(content), media_type="application/json")


def error_response(error: Exception, scope: Scope) -> Response:
    """In the shape of the API that was asked, and noted for the log."""
    error, entry = ApiError.of(error), RequestLog.of(scope)
    entry.fail(error)
    body = error_body(entry.path, error)
    return Response(to_json(body), error.status, _HEADERS.get(error.status), "application/json")
