"""Closes connections that bring no request, or take no reply. Each holds a file descriptor."""

import resource
from collections.abc import Collection
from typing import Any, NamedTuple

from chairlift.server.reply import UNREAD_SECONDS

_CROWDED = 0.75  # of the descriptors that the process may have
_OTHER_FILES = 16  # that it has besides its connections: logs, weights, sockets to workers
_CROWDED_SECONDS = 1.0


class _Seen(NamedTuple):
    request: object  # the latest whose headers have all come
    unsent: int  # bytes
    seconds: float  # since either last advanced


class Silence:
    """uvicorn only times the wait after a reply, and any byte ends that."""

    def __init__(self, keep_alive: float) -> None:
        self._keep_alive = keep_alive
        self._seen: dict[Any, _Seen] = {}

    def tick(self, connections: Collection[Any], seconds: float) -> None:
        """Takes uvicorn's connections. When descriptors run short, idle ones soon make room."""
        most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = len(connections) + _OTHER_FILES
        crowded = most != resource.RLIM_INFINITY and files > _CROWDED * most
        idle_seconds = _CROWDED_SECONDS if crowded else self._keep_alive
        earlier, self._seen = self._seen, {}
        for connection in list(connections):
            request, unsent = connection.cycle, connection.transport.get_write_buffer_size()
            if request and not request.response_complete and not unsent:
                continue  # it is waiting for us, or sending a body, which has its own limit
            before, silent = earlier.get(connection), 0.0
            if before and before.request is request and before.unsent <= unsent:
                silent = before.seconds + seconds
            if silent >= (UNREAD_SECONDS if unsent else idle_seconds):
                connection.transport.abort()
            else:
                self._seen[connection] = _Seen(request, unsent, silent)
