"""The parent's hold on a fork server."""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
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
        return self._order(FORK)

    def change(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """Later workers have `function(state, *arguments)`. If that fails, this server ends."""
        try:
            self._order(CHANGE, (function, arguments))[0].close()
        except (OSError, EOFError):
            self._process.kill()
            self._process.wait()

    def _order(self, order: bytes, call: Any = None) -> tuple[Channel, Any]:
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        try:
            with theirs:
                socket.send_fds(self._control, [order], [theirs.fileno()])
            ours.settimeout(START_SECONDS)
            if call:
                channel.send("call", call)
            _, answer = channel.receive()
            ours.settimeout(None)
        except BaseException as error:
            channel.close()
            if isinstance(error, TimeoutError):  # it hangs, so it is to be replaced
                self._process.kill()
                self._process.wait()
            raise
        return channel, answer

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
