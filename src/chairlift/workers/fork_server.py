"""The parent's hold on a fork server."""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from chairlift.workers.channel import CHANGE, FORK, Channel

_MAIN = "import sys, chairlift.workers.child as child; child.serve_forks(*sys.argv[1:])"
START_SECONDS = 60
# A process with threads cannot fork safely, and these libraries would start some.
_NO_THREADS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class ForkServer:
    """It and its workers are one process group, which ends when this is closed or we end."""

    def __init__(self, module: str) -> None:
        """It imports `module` in the background."""
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), module],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env=os.environ | _NO_THREADS | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )

    def load(self, state: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # it has ended, which `fork` will find
            pickle.dump(state, self._process.stdin)
            self._process.stdin.flush()

    def fork(self) -> tuple[Channel, int]:
        """A new worker's channel and process id. Raises OSError or EOFError if none came."""
        channel = self._order(FORK)
        return channel, self._answer(channel)

    @contextmanager
    def changing(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[None]:
        """Meanwhile its state becomes `function(state, *arguments)`. If it cannot, it is ended."""
        channel, changed = None, False
        with suppress(OSError):
            channel = self._order(CHANGE)
            channel.send("call", (function, arguments))
        try:
            yield
        finally:
            with suppress(OSError, EOFError):
                if channel and self._answer(channel):
                    channel.close()
                    changed = True
            if not changed:
                self._process.kill()
                self._process.wait()

    def _order(self, order: bytes) -> Channel:
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        try:
            with theirs:
                socket.send_fds(self._control, [order], [theirs.fileno()])
        except BaseException:
            channel.close()
            raise
        ours.settimeout(START_SECONDS)
        return channel

    def _answer(self, channel: Channel) -> Any:
        try:
            _, answer = channel.receive()
            channel.socket.settimeout(None)
        except BaseException as error:
            channel.close()
            if isinstance(error, TimeoutError):  # it hangs, so it is to be replaced
                self._process.kill()
                self._process.wait()
            raise
        return answer

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        assert self._process.stdin
        self._control.close()
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        self._process.kill()
        self._process.wait()
