"""What a parent and a worker say to each other."""

import pickle
import socket
from types import SimpleNamespace
from typing import Any, Literal

# The parent sends a call. The worker may log and ask, and ends with a value or an error.
Kind = Literal["call", "log", "ask", "value", "error"]

# What a parent wants of the fork server: a new worker, or a call that gives a new state.
FORK, CHANGE = b"f", b"c"


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")

    def send(self, kind: Kind, content: Any) -> None:
        """To a file, pickle hands a large body as it is, where a copy would hold the GIL."""
        parts: list[bytes] = []
        pickle.dump((kind, content), SimpleNamespace(write=parts.append), pickle.HIGHEST_PROTOCOL)
        for part in parts:
            self.socket.sendall(part)

    def receive(self) -> tuple[Kind, Any]:
        """Raises EOFError once the other side has gone.

        From a file, pickle reads 64 KiB at a time, and other threads run in between.
        """
        try:
            return pickle.load(self._reader)
        except (pickle.UnpicklingError, ConnectionError):  # it went in the middle of a message
            raise EOFError from None

    @property
    def is_open(self) -> bool:
        """For a time when the other side has nothing to say."""
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
