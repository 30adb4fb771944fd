"""The log: one line for each request, and every line as text or as JSON."""

import logging
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chairlift.engine.stepper import clock
from chairlift.files.json import to_json
from chairlift.server.request_log import CLIENT_LEFT, RequestLog

log = logging.getLogger("chairlift")

Report = Callable[[dict[str, Any]], object]

_PROBES = ("/health", "/metrics")  # routers ask many times a second
_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)
_LONGEST = 200  # characters of a value


class LogRequests:
    """Gives each request its id, and reports it once it has ended."""

    def __init__(
        self, app: ASGIApp, count: Callable[[RequestLog], None], report: Report | None
    ) -> None:
        self._app, self._count, self._report = app, count, report

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        entry, began = RequestLog.begin(scope), clock()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = headers["request-id"] = entry.id  # the second: Anthropic
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            entry.status = 500
            raise
        finally:
            entry.status, entry.seconds = entry.status or CLIENT_LEFT, clock() - began
            if entry.path not in _PROBES or entry.status != 200:
                self._count(entry)
                if self._report:
                    known = ((name, v) for name, v in vars(entry).items() if v is not None)
                    self._report({name: _short(value) for name, value in known})


def report(fields: dict[str, Any]) -> None:
    log.info("request", extra={"fields": fields})


def _short(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4)
    return value[:_LONGEST] if isinstance(value, str) else value


class _AsText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """A value that could pass for more fields, or for another line, is quoted."""
        pairs = (
            f"{name}={value if _PLAIN.fullmatch(str(value)) else to_json(value)}"
            for name, value in getattr(record, "fields", {}).items()
        )
        return " ".join([super().format(record), *pairs])


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        return to_json(line | getattr(record, "fields", {}))


def format_log(form: str) -> None:
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_AsJson() if form == "json" else _AsText())
