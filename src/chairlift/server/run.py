"""The server's process: its socket, its start and its orderly end."""

import asyncio
import gc
import logging
import math
import resource
import socket
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from types import FrameType
from typing import Any

import uvicorn

from chairlift.engine.stepper import clock
from chairlift.errors import EngineError, OptionError
from chairlift.protocol.models import Models
from chairlift.server.app import create_app
from chairlift.server.service import Service
from chairlift.server.settings import ModelSpec, Settings
from chairlift.server.silence import Silence
from chairlift.workers.pool import WorkerPool

log = logging.getLogger("chairlift")

_TICK_SECONDS = 0.25
_WARNING_SECONDS = 60


def serve(specs: Sequence[ModelSpec], settings: Settings, workers: WorkerPool[Models]) -> None:
    with _bind(settings) as listener:  # first, so that a port in use shows before a long load
        service = Service(specs, settings, workers=workers)
        with closing(service):
            prepare_process()
            config = uvicorn.Config(
                create_app(service),
                log_config=None,
                access_log=False,
                date_header=False,
                lifespan="off",
                http="h11",  # httptools drops the body of a request that offers to upgrade
                ws="none",
                backlog=4096,
                timeout_keep_alive=settings.keep_alive,  # type: ignore[arg-type]
                timeout_graceful_shutdown=2,
            )
            listener.listen(config.backlog)
            server = _Server(config, service)
            server.run([listener])
    if server.failure:
        raise server.failure


class _Server(uvicorn.Server):
    """Goes on answering while it drains, so that clients get an error rather than a reset."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self.failure: EngineError | None = None
        self._service = service
        self._silence = Silence(service.settings.keep_alive)
        self._warned_at = -math.inf

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.drain()

    async def main_loop(self) -> None:
        service = self._service
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)
        gaps = (service.engine.status(name).max_gap for name in service.registry.loaded)
        if gap := min(filter(None, gaps), default=None):
            log.info("holding gaps between tokens to %.0f ms", gap * 1000)
        announce(*self.servers[0].sockets[0].getsockname()[:2])
        while service.deadline is None and not self.failure:
            await self._tick()
        if self.failure:
            service.drain()  # which ends the live feeds
        else:
            log.info("shutting down: %d requests may finish first", len(service.replies))
        while service.replies and not (service.overdue or self.failure):
            await self._tick()
        service.tick(0)

    async def _tick(self) -> None:
        await asyncio.sleep(_TICK_SECONDS)
        self._service.tick(_TICK_SECONDS)
        self._silence.tick(self.server_state.connections, _TICK_SECONDS)
        self.failure = self._service.fatal()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Out of descriptors, asyncio would log thousands of tracebacks a second."""
        if "socket" not in context:
            loop.default_exception_handler(context)
        elif clock() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = clock()
            log.warning("new connections have to wait: %s", context.get("exception"))


def announce(host: str, port: int) -> None:
    log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)


def _bind(settings: Settings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4, where the name has both
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        where = f"{settings.host}:{settings.port}"
        raise OptionError(f"cannot listen on {where} ({error}): change --host or --port") from None
    return listener


def prepare_process() -> None:
    with suppress(ValueError, OSError):  # every waiting request holds a socket
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(0.001)  # the longest that HTTP can keep the engine from its next step
    gc.freeze()  # or a full collection, which stops every stream, would walk all the imports
